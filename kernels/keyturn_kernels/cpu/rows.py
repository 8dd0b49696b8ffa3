"""Rotating, rounding and sealing rows in numba."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from keyturn_kernels.cpu.chacha import LANES, Words, xor_blocks
from keyturn_kernels.cpu.rotation import Floats, Integers, rotate
from keyturn_kernels.cpu.vectors import compiled, prefetch
from keyturn_kernels.interface import NO_KEY, Batch, Cache
from keyturn_kernels.layout import NONCE_STEP, Layout

WRITE_TOKENS = 16  # at a time, so that every pass over them stays in the processor's own cache


class Format(NamedTuple):
    """A `Layout` in plain numbers, so that one compilation serves every model."""

    sealed: bool
    rotated: bool
    rounds: int
    block_size: int
    first_size: int
    width: int
    value_start: int
    value_size: int
    first_words: int
    row_words: int
    second_stream_word: int
    # Each stored type is float32 with fewer bits: shifted up, its bits are its value over `gain`.
    itemsize: int
    shift: int
    gain: float
    largest: float


class Pool(NamedTuple):
    pages: Words
    keys: Words
    signs: Integers
    layer: int


class Step(NamedTuple):
    starts: Integers
    lengths: Integers
    blocks: Integers
    key_rows: Integers
    shared_key_rows: Integers
    shared_lengths: Integers


@cache
def format_of(layout: Layout) -> Format:
    limits, itemsize = torch.finfo(layout.dtype), layout.dtype.itemsize
    return Format(
        sealed=layout.sealed,
        rotated=layout.rotated,
        rounds=layout.rounds,
        block_size=layout.block_size,
        first_size=layout.sizes[0],
        width=layout.width,
        value_start=layout.value_start,
        value_size=layout.value_size,
        first_words=layout.sizes[0] * itemsize // 4,
        row_words=layout.row_bytes // 4,
        second_stream_word=layout.second_counter * 16,
        itemsize=itemsize,
        shift=23 + int(np.log2(limits.eps)),
        gain=limits.tiny * 2.0**126,
        largest=layout.largest,
    )


def pool_of(cache: Cache) -> Pool:
    pages, keys = (x.numpy().view(np.uint32) for x in (cache.pages, cache.keys.words))
    return Pool(pages, keys, cache.keys.signs.numpy()[cache.layer], cache.layer)


def step_of(batch: Batch) -> Step:
    own = [x.numpy() for x in (batch.starts, batch.lengths, batch.blocks, batch.key_rows)]
    shared = [x.numpy() for x in batch.shared] if batch.shared else [own[3], 0 * own[1]]
    return Step(*map(np.ascontiguousarray, own + shared))


@compiled
def _xor_keystream(
    rows: Words, nonces: Integers, key: Words, layer: int, form: Format, out: Words, ahead: Words
) -> None:
    first, gap = form.first_words, form.second_stream_word - form.first_words
    if not (gap or form.row_words % 16 or rows.size % (16 * LANES)):
        xor_blocks(key, layer, form.rounds, nonces, rows, out, ahead)
        return
    shape = -(-len(rows) // LANES) * LANES, -(-(form.row_words + gap) // 16) * 16
    stream = np.zeros(shape, np.uint32)
    xor_blocks(key, layer, form.rounds, nonces, stream, stream, ahead)
    for row in range(len(rows)):
        for i in range(first):
            out[row, i] = rows[row, i] ^ stream[row, i]
        for i in range(form.row_words - first):
            j = np.uint64(first + i)
            out[row, j] = rows[row, j] ^ stream[row, j + np.uint64(gap)]


@compiled
def open_page(
    pool: Pool,
    form: Format,
    blocks: Integers,
    head: int,
    key_row: int,
    position: int,
    end: int,
    out: Words,
) -> Words:
    """The rows from `position` to `end` or the page's end: in `out`, if they had to be unsealed.

    No other row is touched. Those may be anyone's, and open as NaN.
    """
    block, offset = divmod(position, form.block_size)
    count = min(form.block_size - offset, end - position)
    page = pool.pages[blocks[block], head]
    stored = page[offset * form.row_words : (offset + count) * form.row_words]
    rows = stored.reshape(count, form.row_words)
    if not form.sealed:
        return rows
    ahead = pool.pages[blocks[block + (position + count < end)], head]
    prefetch(ahead, form.block_size * form.row_words)  # its nonces, for which all else would wait
    prefetch(ahead, len(ahead) - 1)
    nonces = _nonces_of(page, form)[offset : offset + count]
    _xor_keystream(rows, nonces, pool.keys[key_row], pool.layer, form, out, ahead)
    return out[:count]


@compiled
def copy(source: Words, target: Words) -> None:
    """numba's own assignment of slices is slow, both to compile and to run."""
    for row in range(len(source)):
        for i in range(source.shape[1]):
            target[row, i] = source[row, i]


@compiled
def decode(rows: Words, form: Format) -> Floats:
    if form.itemsize == 4:
        return rows.view(np.float32)
    if form.itemsize == 2:
        values = _widen(rows.ravel().view(np.uint16), 16, form)
    else:
        values = _widen(rows.ravel().view(np.uint8), 8, form)
    return values.reshape(len(rows), form.width)


@compiled
def _widen(stored: Integers, bits: int, form: Format) -> Floats:
    values = np.empty(len(stored), np.float32)
    sign, gain = 1 << (bits - 1), np.float32(form.gain)
    for i in range(len(stored)):
        word = (stored[i] & sign) << (32 - bits) | (stored[i] & (sign - 1)) << form.shift
        values[i] = np.uint32(word).view(np.float32) * gain
    return values


@compiled
def _encode(values: Floats, form: Format) -> Words:
    rows = np.empty((len(values), form.row_words), np.uint32)
    if form.itemsize == 4:
        _narrow(values.ravel(), rows.ravel(), form)
    elif form.itemsize == 2:
        _narrow(values.ravel(), rows.ravel().view(np.uint16), form)
    else:
        _narrow(values.ravel(), rows.ravel().view(np.uint8), form)
    return rows


@compiled
def _narrow(values: Floats, stored: Integers, form: Format) -> None:
    """Round to the nearest, and ties to even."""
    bits, largest, loss = 8 * form.itemsize, np.float32(form.largest), np.float32(1 / form.gain)
    for i in range(len(values)):
        word = np.int64(np.float32(min(largest, abs(values[i])) * loss).view(np.uint32))
        if form.shift:
            word = (word + (1 << form.shift - 1) - 1 + (word >> form.shift & 1)) >> form.shift
        stored[i] = word | (values[i] < 0) << bits - 1


@compiled
def _nonces_of(page: Words, form: Format) -> Integers:
    return page[form.block_size * form.row_words :].view(np.int64)


@compiled
def write(
    pool: Pool, form: Format, step: Step, slots: Integers, counter: Integers, values: Floats
) -> None:
    """`values` is `[tokens, kv_heads, width]`, and is overwritten."""
    for sequence, own_key in enumerate(step.key_rows):
        start, end = step.starts[sequence], step.starts[sequence + 1]
        shared_end = end - step.lengths[sequence] + step.shared_lengths[sequence]
        while own_key != NO_KEY and start < end:
            is_shared = start < shared_end
            stop = min(start + WRITE_TOKENS, end, shared_end if is_shared else end)
            key_row = np.int64(step.shared_key_rows[sequence] if is_shared else own_key)
            _store(pool, form, key_row, slots[start:stop], counter, values[start:stop])
            start = stop


@compiled
def _store(
    pool: Pool, form: Format, key_row: int, slots: Integers, counter: Integers, values: Floats
) -> None:
    heads, plain = values.shape[1], values.reshape(-1, form.width)
    if form.rotated:
        rotate(plain, pool.signs[key_row], np.int64(0), form.first_size, np.bool_(False))
    rows, nonces = _encode(plain, form), np.empty(len(plain), np.int64)
    if form.sealed:
        for row in range(len(rows)):
            nonces[row] = counter[0]
            counter[0] += NONCE_STEP
        _xor_keystream(rows, nonces, pool.keys[key_row], pool.layer, form, rows, rows.ravel())
    for token, slot in enumerate(slots):
        block, offset = divmod(slot, form.block_size)
        for head in range(heads if slot >= 0 else 0):
            page, row = pool.pages[block, head], token * heads + head
            for i in range(form.row_words):
                page[np.uint64(offset * form.row_words + i)] = rows[row, i]
            if form.sealed:
                _nonces_of(page, form)[offset] = nonces[row]
