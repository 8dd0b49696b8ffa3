"""Rotating rows, and finding and opening them in the pages."""

import triton
import triton.language as tl

from keyturn_kernels.gpu.arguments import Pool
from keyturn_kernels.gpu.chacha import in_order, interleave, keystream
from keyturn_kernels.rotation import FLIPS

_FLIPS = tl.constexpr(FLIPS)


@triton.constexpr_function
def _twos(size: int) -> int:
    return (size & -size).bit_length() - 1


@triton.jit
def rotate(
    rows: tl.tensor,
    pool: Pool,
    key_row: tl.tensor,
    form: tl.constexpr,
    which: tl.constexpr,
    inverse: tl.constexpr,
) -> tl.tensor:
    """One part of rows, in float32 and with zeros in the padding."""
    part: tl.constexpr = form.parts[which]
    if form.rotated:
        columns = tl.arange(0, part.padded)
        signs = pool.signs + key_row * _FLIPS * form.width + part.start + columns
        for flip in tl.static_range(_FLIPS):
            if flip > 0:
                rows = _mix(rows, part)
            own = signs + (_FLIPS - 1 - flip if inverse else flip) * form.width
            rows *= tl.load(own, columns < part.size, 0).to(tl.float32)[None, :]
    return rows


@triton.jit
def _mix(rows: tl.tensor, part: tl.constexpr) -> tl.tensor:
    """Butterflies as sums over an axis of two, which compile to shuffles and move no tile."""
    count: tl.constexpr = rows.shape[0]
    run: tl.constexpr = 1 << _twos(part.size)
    is_high = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(_twos(part.size)):
        pairs = rows.reshape(count * part.padded >> stage + 1, 2, 1 << stage)
        rows = tl.sum(pairs, 1, keep_dims=True) + tl.where(is_high, -2.0, 0.0) * pairs
    if part.size > run:
        runs = rows.reshape(count, part.padded // run, run)
        rows = tl.sum(runs, 1, keep_dims=True) * (2 * run / part.size) - runs
    return rows.reshape(count, part.padded) * run**-0.5


@triton.jit
def addresses(
    pool: Pool, blocks: tl.tensor, heads: tl.tensor, offsets: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    """Those of rows, as words, and of their nonces."""
    pages = (blocks.to(tl.int64) * form.kv_heads + heads) * (form.page_bytes // 8)
    rows = pages * 2 + offsets * (form.row_bytes // 4)
    nonces = pages + (form.block_size * form.row_bytes // 8) + offsets
    return (
        pool.pages.to(tl.pointer_type(tl.uint32)) + rows,
        pool.pages.to(tl.pointer_type(tl.int64)) + nonces,
    )


@triton.jit
def elements(words: tl.tensor, itemsize: tl.constexpr) -> tl.tensor:
    """The same bytes as narrower unsigned integers."""
    count: tl.constexpr = words.shape[0]
    size: tl.constexpr = words.shape[1] * 4 // itemsize
    if itemsize == 2:
        words = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    if itemsize == 1:
        words = interleave(
            words.to(tl.uint8),
            (words >> 8).to(tl.uint8),
            (words >> 16).to(tl.uint8),
            (words >> 24).to(tl.uint8),
        )
    return words.reshape(count, size)


@triton.jit
def _find(
    pool: Pool, table: tl.tensor, head: tl.tensor, positions: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    blocks = tl.load(table + positions // form.block_size)
    return addresses(pool, blocks, head, positions % form.block_size, form)


@triton.jit
def open_strip(
    pool: Pool,
    table: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    key: tl.tuple,
    layer: tl.tensor,
    form: tl.constexpr,
    which: tl.constexpr,
    count: tl.constexpr,
) -> tl.tensor:
    """One strip of `count` rows, in the stored type, unsealed in registers and still rotated.

    From `end` on lie others' rows, which may open as NaN, so the last row stands in for them.
    """
    strip: tl.constexpr = form.strips[which]
    if form.sealed:
        # A thread loads the very words that its ChaCha block covers. With the blocks in any shape
        # but one flat run, Triton moves the keystream between threads.
        flat = tl.arange(0, count * strip.blocks)
        row, block = flat // strip.blocks, flat % strip.blocks
        rows, trailer = _find(pool, table, head, tl.minimum(start + row, end - 1), form)
        stream = keystream(key, layer, tl.load(trailer) | (strip.counter + block), form.rounds)
        place, quarters = rows[:, None] + strip.start * form.itemsize // 4, ()
        for i in tl.static_range(4):
            columns = 16 * block[:, None] + 4 * i + tl.arange(0, 4)[None, :]
            inside = (columns < strip.size * form.itemsize // 4) | (strip.size == strip.padded)
            quarters += (tl.where(inside, tl.load(place + columns, inside) ^ stream[i], 0),)
        values = elements(in_order(quarters, count), form.itemsize).to(form.stored, bitcast=True)
    else:
        rows, _ = _find(pool, table, head, tl.minimum(start + tl.arange(0, count), end - 1), form)
        columns = tl.arange(0, strip.padded)[None, :]
        place = rows.to(tl.pointer_type(form.stored))[:, None] + strip.start + columns
        values = tl.load(place, columns < strip.size, 0.0)
    return values
