"""A layout as compile-time constants."""

from dataclasses import dataclass
from functools import cache

import torch
import triton.language as tl
from triton import next_power_of_2

from keyturn_kernels.layout import CHACHA_BYTES, Layout

STRIP_SIZE = 128
_TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float8_e4m3fn: tl.float8e4nv,
}


@dataclass(frozen=True)
class Span:
    """Columns of a row that are handled as one tile."""

    start: int
    size: int
    padded: tl.constexpr  # a power of two, and whole ChaCha blocks
    counter: tl.constexpr  # of the first of those
    blocks: tl.constexpr


@dataclass(frozen=True)
class Geometry:
    sealed: bool
    rotated: bool
    rounds: tl.constexpr
    largest: float
    stored: tl.dtype
    itemsize: int
    kv_heads: int
    block_size: int
    width: int
    key_size: int
    value_size: int
    row_bytes: int
    page_bytes: int
    # A rotation needs a whole part.
    parts: tuple[Span, Span]
    key_parts: tl.constexpr
    value_part: tl.constexpr
    # Attention unseals narrower strips, so that a thread holds few ChaCha blocks at a time.
    # The key's come first, and the value's begin at `first_value_strip`.
    strips: tuple[Span, ...]
    all_strips: tl.constexpr
    key_strips: tl.constexpr
    first_value_strip: tl.constexpr
    value_strips: tl.constexpr


@cache
def geometry_of(layout: Layout, kv_heads: int) -> Geometry:
    itemsize = layout.dtype.itemsize
    per_block = CHACHA_BYTES // itemsize

    def span(start: int, size: int, counter: int) -> Span:
        padded = max(next_power_of_2(size), per_block)
        return Span(start, size, *map(tl.constexpr, (padded, counter, padded // per_block)))

    def strips(part: Span) -> tuple[Span, ...]:
        return tuple(
            span(part.start + i, min(STRIP_SIZE, part.size - i), part.counter + i // per_block)
            for i in range(0, part.size, STRIP_SIZE)
        )

    first, second = span(0, layout.sizes[0], 0), span(*layout.sizes, layout.second_counter)
    value, everything = first if layout.latent else second, strips(first) + strips(second)
    return Geometry(
        sealed=layout.sealed,
        rotated=layout.rotated,
        rounds=tl.constexpr(layout.rounds),
        largest=layout.largest,
        stored=_TYPES[layout.dtype],
        itemsize=itemsize,
        kv_heads=kv_heads,
        block_size=layout.block_size,
        width=layout.width,
        key_size=layout.key_size,
        value_size=layout.value_size,
        row_bytes=layout.row_bytes,
        page_bytes=layout.page_bytes,
        parts=(first, second),
        key_parts=tl.constexpr(1 + layout.latent),
        value_part=tl.constexpr(0 if layout.latent else 1),
        strips=everything,
        all_strips=tl.constexpr(len(everything)),
        key_strips=tl.constexpr(len(everything if layout.latent else strips(first))),
        first_value_strip=tl.constexpr(everything.index(strips(value)[0])),
        value_strips=tl.constexpr(len(strips(value))),
    )
