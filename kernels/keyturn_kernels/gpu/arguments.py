"""A cache and a batch as kernel arguments, and how a program finds its place in them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from keyturn_kernels.interface import NO_KEY as _NO_KEY
from keyturn_kernels.interface import Batch, Cache

NO_KEY = tl.constexpr(_NO_KEY)


class Pool(NamedTuple):
    pages: Tensor
    keys: Tensor
    signs: Tensor


class Step(NamedTuple):
    starts: Tensor
    lengths: Tensor
    key_rows: Tensor
    shared_key_rows: Tensor
    shared_lengths: Tensor


class Strided(NamedTuple):
    """`[tokens, heads, size]` activations."""

    data: Tensor
    token_stride: int
    head_stride: int


def pool_of(cache: Cache) -> Pool:
    return Pool(cache.pages, cache.keys.words, cache.keys.signs[cache.layer])


def step_of(batch: Batch) -> Step:
    shared = batch.shared or (batch.key_rows, batch.lengths)  # not read without sharing
    return Step(batch.starts, batch.lengths, batch.key_rows, *shared)


def strided(activations: Tensor) -> Strided:
    if activations.stride(2) != 1:
        activations = activations.contiguous()
    return Strided(activations, activations.stride(0), activations.stride(1))


@triton.jit
def load(
    source: Strided, tokens: tl.tensor, heads: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    rows = tokens.to(tl.int64) * source.token_stride + heads * source.head_stride
    return tl.load(source.data + rows[:, None] + columns[None, :], mask, 0.0)


@triton.jit
def chunk_of(step: Step, sequence: tl.tensor) -> tl.tuple:
    """Its first token in the batch, the count of its new tokens, and that of older ones."""
    start = tl.load(step.starts + sequence)
    new = tl.load(step.starts + sequence + 1) - start
    return start, new, tl.load(step.lengths + sequence) - new


@triton.jit
def locate(step: Step, sequences: tl.tensor, token: tl.tensor, decoding: tl.constexpr) -> tl.tuple:
    """A token's sequence, position and key row."""
    if decoding:
        sequence = token
    else:
        sequence = token * 0
        for first in range(1, sequences, 128):
            others = first + tl.arange(0, 128)
            starts = tl.load(step.starts + others, others < sequences, token + 1)
            sequence += tl.sum((starts <= token).to(tl.int32))
    sequence = tl.minimum(sequence, sequences - 1)
    start, new, older = chunk_of(step, sequence)
    key_row = tl.where(token < start + new, tl.load(step.key_rows + sequence), NO_KEY)
    return sequence, older + token - start, key_row
