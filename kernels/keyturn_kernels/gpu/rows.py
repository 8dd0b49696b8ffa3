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
def open_strip(
    rows: tl.tensor,
    trailer: tl.tensor,
    key: tl.tuple,
    layer: tl.tensor,
    form: tl.constexpr,
    which: tl.constexpr,
) -> tl.tensor:
    """`[rows, strip.padded]` in the stored type, unsealed in registers and still rotated."""
    strip: tl.constexpr = form.strips[which]
    rows += strip.start * form.itemsize // 4
    size: tl.constexpr = strip.size * form.itemsize // 4
    if form.sealed:
        # A thread loads the very words that its ChaCha block covers, and the nonces are loaded in
        # that shape too. In any other, Triton moves the keystream between threads.
        nonces = tl.load(trailer[:, None].broadcast_to(rows.shape[0], strip.blocks))
        stream, quarters = keystream(key, layer, nonces, strip.counter, form.rounds), ()
        first = 16 * tl.arange(0, strip.blocks)[None, :, None] + tl.arange(0, 4)[None, None, :]
        for i in tl.static_range(4):
            inside = (first + 4 * i < size) | (strip.size == strip.padded)
            words = tl.load(rows[:, None, None] + first + 4 * i, inside) ^ stream[i]
            quarters += (tl.where(inside, words, 0),)
        values = elements(in_order(quarters), form.itemsize).to(form.stored, bitcast=True)
    else:
        columns = tl.arange(0, strip.padded)[None, :]
        place = rows.to(tl.pointer_type(form.stored))[:, None] + columns
        values = tl.load(place, columns < strip.size, 0.0)
    return values
