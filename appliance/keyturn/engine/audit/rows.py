"""Raw rows as numbers, and the search for the tokens that they resemble."""

import torch
from torch import Tensor

from keyturn.errors import InputError
from keyturn_kernels.layout import Layout

NO_GUESS = -1
DISTANCES_AT_ONCE = 1 << 23


class Vocabulary:
    """The tokens that the first layer tells apart, and what the public weights say of their rows.

    Of tokens with identical rows, such as padding, one stands for all. A *candidate* is an index
    into `tokens`.
    """

    def __init__(self, rows: Tensor, layout: Layout) -> None:
        if not rows.isfinite().all() or (rows == rows[0]).all():
            raise InputError("the model's first layer gives NaN, or the same for every token")
        _, kinds = torch.unique(rows.flatten(1), dim=0, return_inverse=True)
        firsts = {kind: token for token, kind in reversed(list(enumerate(kinds.tolist())))}
        self.tokens = torch.tensor(sorted(firsts.values()))
        self.norms = norms(rows[self.tokens], layout)
        self.values = values(rows[self.tokens], layout).contiguous()

    def __len__(self) -> int:
        return len(self.tokens)

    def decode(self, dump: Tensor, layout: Layout) -> Tensor:
        """A part that is far too long for any token becomes NaN, so that it hides no other."""
        rows = dump.view(layout.dtype).float()
        plausible = norms(rows, layout) <= 2 * self.norms.amax(0)
        return rows.where(plausible.repeat_interleave(torch.tensor(layout.sizes), -1), torch.nan)


def norms(rows: Tensor, layout: Layout) -> Tensor:
    """`[tokens, kv_heads, 2]`. Neither RoPE nor a rotation changes these."""
    return torch.stack([part.norm(dim=-1) for part in rows.split_with_sizes(layout.sizes, -1)], -1)


def values(rows: Tensor, layout: Layout) -> Tensor:
    """The part that does not depend on the position."""
    return rows.narrow(-1, layout.value_start, layout.value_size)


def nearest(found: Tensor, expected: Tensor) -> Tensor:
    """For each of `[positions, groups, size]`, the closest of `[candidates, groups, size]`.

    Groups that are not finite are left out, and a position with no others gets `NO_GUESS`.
    """
    usable = found.isfinite().all(-1)
    # The squared distance, less a term that all candidates share, as one matrix product.
    left = torch.cat([-2 * found.where(usable[..., None], 0).flatten(1), usable], 1)
    right = torch.cat([expected.flatten(1), expected.square().sum(-1)], 1)
    chunks = torch.split(left, max(1, DISTANCES_AT_ONCE // len(right)))
    guesses = torch.cat([(chunk @ right.T).min(1).indices for chunk in chunks])
    return guesses.where(usable.any(1), NO_GUESS)
