"""The attention kernel. A program takes one split of one context, for one tile of queries."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from keyturn_kernels.gpu.arguments import NO_KEY, Pool, Step, Strided, chunk_of, load
from keyturn_kernels.gpu.chacha import load_key
from keyturn_kernels.gpu.rows import open_strip
from keyturn_kernels.gpu.softmax import LOG2_E, LOWEST, finish, weigh


class Results(NamedTuple):
    outputs: Tensor  # [tokens, heads, keys, most splits, value size], still rotated
    log_sums: Tensor  # the same, less the last axis
    counts: Tensor  # [keys, sequences]: the splits in use


@triton.jit
def _rows_under_key(
    step: Step,
    sequence: tl.tensor,
    window: tl.constexpr,
    keys: tl.constexpr,
    decoding: tl.constexpr,
) -> tl.tuple:
    """The first of them and their count; the count under either key; that of new tokens."""
    _, new, older = chunk_of(step, sequence)
    start = tl.maximum(0, older - window + 1) if window > 0 else older * 0
    live = (tl.load(step.key_rows + sequence) != NO_KEY) & (new > 0)
    end = tl.where(live, older + decoding, start)
    everything = end - start
    if keys == 2:
        boundary, is_shared = tl.load(step.shared_lengths + sequence), tl.program_id(1) == 1
        start = tl.where(is_shared, start, tl.maximum(start, boundary))
        end = tl.where(is_shared, tl.minimum(end, boundary), end)
    return start, tl.maximum(end - start, 0), everything, new


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, sums: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    """`sums + a @ b`, from `b.T` if transposed. That puts the cache's rows on the long side of
    Hopper's matrix instruction, which a decode's few queries cannot fill."""
    return tl.dot(b, a.T, sums.T, "ieee").T if transposed else tl.dot(a, b, sums, "ieee")


@triton.jit(
    do_not_specialize=[
        "layer",
        "sequences",
        "table_stride",
        "shared_queries",
        "budget",
        "most_splits",
    ]
)
def attend_splits(
    pool: Pool,
    layer: tl.tensor,
    step: Step,
    sequences: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    queries: Strided,
    shared_queries: tl.tensor,
    results: Results,
    budget: tl.tensor,
    most_splits: tl.tensor,
    scale: tl.tensor,
    window: tl.constexpr,
    keys: tl.constexpr,
    sequence_tile: tl.constexpr,
    query_tile: tl.constexpr,
    row_tile: tl.constexpr,
    form: tl.constexpr,
    heads: tl.constexpr,
    decoding: tl.constexpr,
) -> None:
    group: tl.constexpr = heads // form.kv_heads
    item, kv_head = tl.program_id(0) // form.kv_heads, tl.program_id(0) % form.kv_heads
    is_shared, every = tl.program_id(1), tl.arange(0, sequence_tile)

    # Splits are shared out by work, so that one long context holds up no batch.
    listed = every < sequences
    _, sizes, whole, new = _rows_under_key(step, tl.where(listed, every, 0), window, keys, decoding)
    tiles = tl.where(listed, tl.cdiv(new * group, query_tile), 0)
    fair = (tl.sum(whole.to(tl.int64) * tiles) // (budget * row_tile) + 1) * row_tile
    fair = tl.minimum(fair, 1 << 30).to(tl.int32)
    counts = tl.where(sizes > 0, tl.minimum(tl.maximum(sizes // fair, 1), most_splits), 0)
    if tl.program_id(0) == 0:
        tl.store(results.counts + is_shared * sequences + every, counts, listed)
    before = tl.cumsum(counts * tiles) <= item
    sequence = tl.sum(before.to(tl.int32))
    if sequence >= sequences:
        return
    item -= tl.sum(tl.where(before, counts * tiles, 0))
    count = tl.sum(tl.where(every == sequence, counts, 0))
    first, split = item // count * query_tile, item % count

    first_token, chunk, older = chunk_of(step, sequence)
    index = first + tl.arange(0, query_tile)
    real, member, offset = index < chunk * group, index % group, index // group
    token, head = first_token + offset, kv_head * group + member
    places = ((token.to(tl.int64) * heads + head) * keys + is_shared) * most_splits + split

    start, size, _, _ = _rows_under_key(step, sequence, window, keys, decoding)
    share = tl.cdiv(size, count * row_tile) * row_tile
    start, end = start + split * share, start + tl.minimum(size, (split + 1) * share)
    if window > 0:
        start = tl.maximum(start, older + first // group - window + 1)
    if start >= end:
        tl.store(results.log_sums + places, -float("inf"), real)
        return

    operands, sums = (), ()
    for i in tl.static_range(form.key_strips):
        columns = tl.arange(0, form.strips[i].padded)
        inside = real[:, None] & (columns < form.strips[i].size)[None, :]
        columns += form.strips[i].start
        operands += (load(queries, token + is_shared * shared_queries, head, columns, inside),)
    for i in tl.static_range(form.first_value_strip, form.first_value_strip + form.value_strips):
        sums += (tl.zeros([query_tile, form.strips[i].padded], tl.float32),)
    top, total = tl.full([query_tile], LOWEST, tl.float32), tl.zeros([query_tile], tl.float32)
    key_rows = tl.where(is_shared == 1, step.shared_key_rows, step.key_rows)
    key = load_key(pool.keys, tl.load(key_rows + sequence))
    table += sequence.to(tl.int64) * table_stride

    for tile in range(start, end, row_tile):
        values, scores = (), tl.zeros([query_tile, row_tile], tl.float32)
        for i in tl.static_range(form.all_strips):
            strip = open_strip(pool, table, kv_head, tile, end, key, layer, form, i, row_tile)
            strip = strip.to(operands[0].dtype)
            if form.first_value_strip <= i and i < form.first_value_strip + form.value_strips:
                # Transposed any later, it would wait in registers and not in shared memory.
                values += (strip.T if decoding else strip,)
            if i < form.key_strips:
                scores = _multiply(operands[i], strip if decoding else strip.T, scores, decoding)

        positions = tile + tl.arange(0, row_tile)
        seen = (positions < end)[None, :]
        if window > 0 and not decoding:
            seen &= positions[None, :] > (older + offset - window)[:, None]
        scores = tl.where(seen, scores * (scale * LOG2_E), -float("inf"))
        weights, fade, top, total = weigh(scores, top, total)
        weights, updated = weights.to(operands[0].dtype), ()
        for i in tl.static_range(form.value_strips):
            updated += (_multiply(weights, values[i], sums[i] * fade[:, None], decoding),)
        sums = updated

    factor, log_sum = finish(top, total)
    tl.store(results.log_sums + places, log_sum, real)
    for i in tl.static_range(form.value_strips):
        columns = tl.arange(0, sums[i].shape[1])[None, :]
        columns += form.strips[form.first_value_strip + i].start - form.parts[form.value_part].start
        inside = real[:, None] & (columns < form.value_size)
        place = results.outputs + places[:, None] * form.value_size + columns
        tl.store(place, sums[i] * factor[:, None], inside)
