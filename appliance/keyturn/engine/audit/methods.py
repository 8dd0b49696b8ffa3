"""Four ways to guess a prompt from its rows. None is given a key, the prompt or even the mode."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from keyturn.engine.audit.rows import Vocabulary, nearest, norms, values
from keyturn_kernels.layout import Layout

REFINEMENTS = 4


@dataclass(frozen=True)
class View:
    """All that the auditor has. Dumps are `[tokens, kv_heads, row_bytes]`, of the same slots."""

    vocabulary: Vocabulary
    layout: Layout
    filler_dump: Tensor  # after a prompt that repeats one token
    known_prompt: Tensor  # as candidates
    known_dump: Tensor
    secret_dump: Tensor

    def rows(self, dump: Tensor) -> Tensor:
        return self.vocabulary.decode(dump, self.layout)

    def values(self, dump: Tensor) -> Tensor:
        return values(self.rows(dump), self.layout)


def match_norms(view: View) -> Tensor:
    """A rotation keeps each part's norm, and in the first layer that depends on the token alone."""

    def logarithms(lengths: Tensor) -> Tensor:  # rounding errors are relative
        return (lengths.double() + 1e-12).log().flatten(1)[..., None]

    found = norms(view.rows(view.secret_dump), view.layout)
    return nearest(logarithms(found), logarithms(view.vocabulary.norms))


def match_inner_products(view: View) -> Tensor:
    """A rotation also keeps inner products, so rows that norms identify help to identify the rest.

    Wrong guesses average out, and each round leaves fewer.
    """
    found, public = view.values(view.secret_dump), view.vocabulary.values
    products = torch.einsum("thd,uhd->htu", found, found.nan_to_num())
    lengths = found.norm(dim=-1, keepdim=True)
    guesses = match_norms(view)
    for _ in range(REFINEMENTS):
        # The plain rows that would have these products with the guessed tokens.
        implied = torch.einsum("htu,dhu->thd", products, _inverse(public[guesses]))
        implied = normalize(implied, dim=-1) * lengths  # wrong guesses shrink them
        earlier, guesses = guesses, nearest(implied, public)
        if guesses.equal(earlier):
            break
    return guesses


def solve_rotation(view: View) -> Tensor:
    """A known prompt pairs plain values with stored ones, which determines the rotation."""
    public = view.vocabulary.values
    plain, stored = public[view.known_prompt], view.values(view.known_dump).nan_to_num()
    left, _, right = torch.linalg.svd(plain.flatten(0, 1).T @ stored.flatten(0, 1))  # Procrustes
    return nearest(view.values(view.secret_dump), public @ (left @ right))


def xor_dumps(view: View) -> Tensor:
    """If a slot's keystream repeats, it cancels in the XOR of two dumps.

    The filler's values are the same in every slot, so XOR with them leaves the other dump's sign
    bits, each flipped always or never. The known prompt shows how those follow from plain values.
    """

    def signs(dump: Tensor) -> Tensor:
        size = view.layout.dtype.itemsize
        top_bytes = (dump ^ view.filler_dump)[..., size - 1 :: size]
        return values(1 - 2 * (top_bytes >> 7).float(), view.layout)

    public, known = view.vocabulary.values, signs(view.known_dump)
    fit = torch.einsum("dht,the->hde", _inverse(public[view.known_prompt]), known)
    expected = torch.einsum("chd,hde->che", public, fit).sign()
    trust = (expected[view.known_prompt] * known).mean(0)  # bits that are noise count for little
    return nearest(signs(view.secret_dump) * trust, expected * trust)


def _inverse(rows: Tensor) -> Tensor:
    """Each head's least-squares inverse, `[size, kv_heads, tokens]`."""
    # Fainter directions hold little but rounding errors, which inverting would blow up.
    inverse: Tensor = torch.linalg.pinv(rows.transpose(0, 1), rtol=0.01)
    return inverse.transpose(0, 1)


METHODS: dict[str, Callable[[View], Tensor]] = {
    "norms": match_norms,
    "inner_products": match_inner_products,
    "known_prompt": solve_rotation,
    "xor": xor_dumps,
}
