"""The attention kernel. A program takes one split of one context, for one tile of queries."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from keyturn_kernels.gpu.arguments import Pool, Step, Strided, chunk_of, load
from keyturn_kernels.gpu.chacha import load_key
from keyturn_kernels.gpu.plan import load_task
from keyturn_kernels.gpu.rows import open_strip
from keyturn_kernels.gpu.softmax import LOG2_E, LOWEST, finish, weigh


class Results(NamedTuple):
    outputs: Tensor  # [tokens, heads, keys, most splits, value size], still rotated
    log_sums: Tensor  # the same, less the last axis
    counts: Tensor  # [keys, sequences]: the splits in use


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, sums: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    """`sums + a @ b`, from `b.T` if transposed. That puts the cache's rows on the long side of
    Hopper's matrix instruction, which a decode's few queries cannot fill."""
    return tl.dot(b, a.T, sums.T, "ieee").T if transposed else tl.dot(a, b, sums, "ieee")


@triton.jit(do_not_specialize=["layer", "table_stride", "shared_queries", "most_splits"])
def attend_splits(
    pool: Pool,
    layer: tl.tensor,
    step: Step,
    tasks: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    queries: Strided,
    shared_queries: tl.tensor,
    results: Results,
    most_splits: tl.tensor,
    scale: tl.tensor,
    window: tl.constexpr,
    keys: tl.constexpr,
    query_tile: tl.constexpr,
    row_tile: tl.constexpr,
    form: tl.constexpr,
    heads: tl.constexpr,
    decoding: tl.constexpr,
) -> None:
    group: tl.constexpr = heads // form.kv_heads
    is_shared, kv_head = tl.program_id(1), tl.program_id(0) % form.kv_heads
    number = (is_shared * tl.num_programs(0) + tl.program_id(0)) // form.kv_heads
    sequence, first, split, start, end = load_task(tasks, number)
    if sequence < 0:
        return
    first_token, chunk, older = chunk_of(step, sequence)
    index = first + tl.arange(0, query_tile)
    real, member, offset = index < chunk * group, index % group, index // group
    token, head = first_token + offset, kv_head * group + member
    places = ((token.to(tl.int64) * heads + head) * keys + is_shared) * most_splits + split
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
