"""Paged attention over a rotated cache, in plain torch.

The cache is `[blocks, kv_heads, block_size, 2 * head_size]`, with K and V side by side.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from keyturn_kernels.rotation import rotate, unrotate


@dataclass(frozen=True)
class Sequence:
    """One sequence's share of a batch."""

    tokens: slice  # its new tokens among the batch's
    length: int  # cached and new tokens together
    blocks: Tensor  # its row of the block table


def write(cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor, signs: Tensor) -> None:
    """Store each token's rows under its `[tokens, 2, FLIPS, head_size]` signs, in place.

    A slot is `block * block_size + offset`; a negative one is padding, and is skipped.
    """
    rows = torch.cat([rotate(keys, signs[:, 0]), rotate(values, signs[:, 1])], dim=-1)
    real = slots >= 0
    slots, block_size = slots[real], cache.shape[2]
    cache[slots // block_size, :, slots % block_size] = rows[real].to(cache.dtype)


def attend(
    cache: Tensor,
    queries: Tensor,
    sequences: list[Sequence],
    signs: Tensor,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Causal attention of `[tokens, heads, head_size]` queries, whose own rows are written already.

    Queries are rotated like keys and outputs rotated back, so the result is plain attention's.
    """
    rotated = rotate(queries, signs[:, 0]).to(cache.dtype)
    output = torch.zeros_like(rotated)
    for sequence in sequences:
        output[sequence.tokens] = _attend_one(
            cache, rotated[sequence.tokens], sequence, scale, window
        )
    return unrotate(output, signs[:, 1]).to(queries.dtype)


def _attend_one(
    cache: Tensor, queries: Tensor, sequence: Sequence, scale: float, window: int | None
) -> Tensor:
    block_size, end = cache.shape[2], sequence.length
    first_new = end - len(queries)
    start = 0 if window is None else max(0, first_new - window + 1)

    # Rows outside start:end may be anyone's, or NaN. They are cut off, never masked by a product.
    blocks = sequence.blocks[start // block_size : -(-end // block_size)]
    rows = cache[blocks].transpose(0, 1).flatten(1, 2)
    keys, values = rows[None, :, start % block_size :][:, :, : end - start].chunk(2, dim=-1)

    mask = None
    if len(queries) > 1:
        positions = torch.arange(start, end, device=cache.device)
        age = positions[first_new - start :, None] - positions
        mask = (age >= 0) & (age < (window or end))
    return scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
    )[0].transpose(0, 1)
