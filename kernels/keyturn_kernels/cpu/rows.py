"""Rotating, rounding and sealing rows in numba."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray

from keyturn_kernels.cpu.chacha import Words, keystream
from keyturn_kernels.interface import NO_KEY, Batch, Cache
from keyturn_kernels.layout import NONCE_STEP, Layout
from keyturn_kernels.rotation import FLIPS

Floats = NDArray[np.float32]
Integers = NDArray[Any]

# Sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning.
compiled = njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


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
def rotate(row: Floats, signs: Integers, start: int, inverse: bool) -> None:
    """In place, by the signs from column `start` on."""
    size = len(row)
    run = size & -size
    for flip in range(FLIPS):
        if flip:
            _mix(row, run)
        factors = signs[FLIPS - 1 - flip if inverse else flip, start:]
        gain = np.float32(run**-0.5 if flip else 1)
        for i in range(size):
            row[i] *= factors[i] * gain


@compiled
def _mix(row: Floats, run: int) -> None:
    """Every stage of butterflies pairs neighbours, so that each is one loop that vectorises."""
    half, spare = np.uint64(run // 2), np.empty(run, np.float32)
    for first in range(0, len(row), run):
        own = row[first : first + run]
        for _ in range(int(np.log2(run))):
            for i in range(run // 2):
                low, high = own[np.uint64(2 * i)], own[np.uint64(2 * i + 1)]
                spare[i], spare[half + np.uint64(i)] = low + high, low - high
            for i in range(run):
                own[i] = spare[i]
    runs = len(row) // run
    if runs > 1:
        for first in range(run):
            twice_mean = row[first::run].sum() * np.float32(2 / runs)
            for i in range(first, len(row), run):
                row[i] = twice_mean - row[i]


@compiled
def xor_keystream(rows: Words, nonces: Integers, key: Words, layer: int, form: Format) -> Words:
    first, gap = form.first_words, form.second_stream_word - form.first_words
    stream = keystream(key, layer, nonces, (form.row_words + gap + 15) // 16, form.rounds, rows)
    if stream.shape == rows.shape:  # the usual case, in one long loop
        result, words = stream.ravel(), rows.ravel()
        for i in range(len(words)):
            result[i] ^= words[i]
        return stream
    crossed = np.empty_like(rows)
    for row in range(len(rows)):
        for i in range(form.row_words):
            crossed[row, i] = rows[row, i] ^ stream[row, i + gap * (i >= first)]
    return crossed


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
def _encode(values: Floats, row: Words, form: Format) -> None:
    """Round to the nearest, and ties to even."""
    bits, largest, loss = 8 * form.itemsize, np.float32(form.largest), np.float32(1 / form.gain)
    row[:] = 0
    for i, value in enumerate(values):
        word = np.int64(np.float32(min(largest, abs(value)) * loss).view(np.uint32))
        if form.shift:
            word = (word + (1 << form.shift - 1) - 1 + (word >> form.shift & 1)) >> form.shift
        row[i * bits >> 5] |= (word | (value < 0) << bits - 1) << (i * bits & 31)


@compiled
def nonces_of(page: Words, form: Format) -> Integers:
    return page[form.block_size * form.row_words :].view(np.int64)


@compiled
def write(
    pool: Pool, form: Format, step: Step, slots: Integers, counter: Integers, values: Floats
) -> None:
    """`values` is `[tokens, kv_heads, width]`, and is overwritten."""
    heads = values.shape[1]
    rows = np.empty((heads, form.row_words), np.uint32)
    for sequence, own_key in enumerate(step.key_rows):
        end = step.starts[sequence + 1]
        for token in range(step.starts[sequence], end):
            if own_key == NO_KEY or slots[token] < 0:
                continue
            is_shared = step.lengths[sequence] - end + token < step.shared_lengths[sequence]
            key_row = step.shared_key_rows[sequence] if is_shared else own_key
            for head in range(heads):
                row = values[token, head]
                if form.rotated:
                    rotate(row[: form.first_size], pool.signs[key_row], 0, False)
                    rotate(row[form.first_size :], pool.signs[key_row], form.first_size, False)
                _encode(row, rows[head], form)
            block, offset = divmod(slots[token], form.block_size)
            if form.sealed:
                nonces = counter[0] + np.arange(heads) * NONCE_STEP
                counter[0] += heads * NONCE_STEP
                rows = xor_keystream(rows, nonces, pool.keys[key_row], pool.layer, form)
                for head in range(heads):
                    nonces_of(pool.pages[block, head], form)[offset] = nonces[head]
            for head in range(heads):
                stored = pool.pages[block, head, offset * form.row_words :]
                for i in range(form.row_words):
                    stored[i] = rows[head, i]
