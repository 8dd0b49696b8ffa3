"""Causal attention among a step's new tokens. It reads activations, and never the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keyturn_kernels.gpu.arguments import NO_KEY, Step, Strided, chunk_of, load, step_of, strided
from keyturn_kernels.gpu.softmax import LOG2_E, LOWEST, finish, weigh
from keyturn_kernels.gpu.tiling import for_new_tokens
from keyturn_kernels.interface import Batch, Partial


def attend_new(
    batch: Batch,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    earlier: Partial | None,
) -> Tensor:
    (tokens, heads, key_size), value_size = queries.shape, values.shape[-1]
    tiling = for_new_tokens(value_size)
    output = queries.new_zeros(tokens, heads, value_size)
    # Two tiles of a power of two each waste nothing on sizes such as 96 and 192.
    main = max(16, 1 << key_size.bit_length() - 1)
    _attend_new[heads, triton.cdiv(batch.longest_chunk, tiling.queries), len(batch.lengths)](
        step_of(batch),
        *map(strided, (queries, keys, values)),
        strided(earlier.output if earlier else output),
        earlier.log_sum.contiguous() if earlier else output.new_empty(1, dtype=torch.float32),
        output,
        scale,
        has_earlier=int(earlier is not None),
        window=window or 0,
        group=heads // keys.shape[1],
        key_size=key_size,
        main=main,
        rest=max(16, triton.next_power_of_2(key_size - main)) if key_size > main else 0,
        value_size=value_size,
        value_tile=max(16, triton.next_power_of_2(value_size)),
        query_tile=tiling.queries,
        row_tile=tiling.rows,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output


@triton.jit
def _tile(
    source: Strided,
    tokens: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    start: tl.constexpr,
    padded: tl.constexpr,
    size: tl.constexpr,
) -> tl.tensor:
    columns = start + tl.arange(0, padded)
    return load(source, tokens, head, columns, (tokens < end)[:, None] & (columns < size)[None, :])


@triton.jit(do_not_specialize=["has_earlier"])
def _attend_new(
    step: Step,
    queries: Strided,
    keys: Strided,
    values: Strided,
    earlier: Strided,
    earlier_log_sum: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    has_earlier: tl.tensor,
    window: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    value_size: tl.constexpr,
    value_tile: tl.constexpr,
    query_tile: tl.constexpr,
    row_tile: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), tl.program_id(2)
    start, new, _ = chunk_of(step, sequence)
    end = start + new
    first = start + (tl.num_programs(1) - 1 - tl.program_id(1)) * query_tile  # the longest first
    if (first >= end) | (tl.load(step.key_rows + sequence) == NO_KEY):
        return
    tokens = first + tl.arange(0, query_tile)
    results = tokens.to(tl.int64) * tl.num_programs(0) + head
    query = _tile(queries, tokens, end, head, 0, main, key_size)
    if rest > 0:
        query_rest = _tile(queries, tokens, end, head, main, rest, key_size)

    top, total = tl.full([query_tile], LOWEST, tl.float32), tl.zeros([query_tile], tl.float32)
    sums = tl.zeros([query_tile, value_tile], tl.float32)
    if has_earlier == 1:
        log_sum = tl.load(earlier_log_sum + results, tokens < end, -float("inf"))
        top, total = tl.maximum(top, log_sum * LOG2_E), (log_sum != -float("inf")).to(tl.float32)
        sums = _tile(earlier, tokens, end, head, 0, value_tile, value_size).to(tl.float32)

    if window > 0:
        start += tl.maximum(0, first - start - window + 1) // row_tile * row_tile
    bounds = start, first, tl.minimum(end, first + query_tile)
    for diagonal in tl.static_range(2):
        for tile in range(bounds[diagonal], bounds[diagonal + 1], row_tile):
            rows = tile + tl.arange(0, row_tile)
            key = _tile(keys, rows, end, head // group, 0, main, key_size)
            scores = tl.dot(query, key.T, input_precision="ieee")
            if rest > 0:
                key_rest = _tile(keys, rows, end, head // group, main, rest, key_size)
                scores = tl.dot(query_rest, key_rest.T, scores, "ieee")
            scores *= scale * LOG2_E
            if diagonal:
                scores = tl.where(rows[None, :] <= tokens[:, None], scores, -float("inf"))
            if window > 0:
                scores = tl.where(rows[None, :] > tokens[:, None] - window, scores, -float("inf"))
            weights, fade, top, total = weigh(scores, top, total)
            value = _tile(values, rows, end, head // group, 0, value_tile, value_size)
            sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], "ieee")

    factor, _ = finish(top, total)
    columns = tl.arange(0, value_tile)[None, :]
    inside = (tokens < end)[:, None] & (columns < value_size)
    tl.store(output + results[:, None] * value_size + columns, sums * factor[:, None], inside)
