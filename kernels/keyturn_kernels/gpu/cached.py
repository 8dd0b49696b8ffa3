"""Attention over cached rows, which are unsealed in registers and never stored plain.

Three launches: plan the splits and rotate the queries; attend to each split, under one key; merge
them and rotate back. No grid depends on a length, so a CUDA graph can replay them.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from keyturn_kernels.gpu import tiling
from keyturn_kernels.gpu.arguments import pool_of, step_of, strided
from keyturn_kernels.gpu.geometry import geometry_of
from keyturn_kernels.gpu.plan import TASK_FIELDS
from keyturn_kernels.gpu.prepare import prepare
from keyturn_kernels.gpu.queries import merge_splits
from keyturn_kernels.gpu.splits import Results, attend_splits
from keyturn_kernels.interface import Batch, Cache, Partial


def attend_cached(
    cache: Cache, batch: Batch, queries: Tensor, scale: float, window: int | None
) -> Partial:
    layout, (tokens, heads, _) = cache.layout, queries.shape
    form = geometry_of(layout, cache.pages.shape[1])
    group = heads // form.kv_heads
    tile = tiling.for_decode(layout, group) if batch.decoding else tiling.for_context(layout)
    pool, step, sequences = pool_of(cache), step_of(batch), len(batch.lengths)
    shape = {"form": form, "heads": heads, "decoding": batch.decoding}
    keys = 2 if batch.shared else 1
    head_tile = min(next_power_of_2(heads), 1 if batch.decoding else 4)
    by_heads = tokens, cdiv(heads, head_tile)

    # FP8 widens to float16 in one instruction.
    operand = torch.float16 if form.itemsize == 1 else layout.dtype
    rotated, rotations = queries, 0
    if layout.rotated or operand != queries.dtype:
        rotated = queries.new_empty(keys * tokens, heads, layout.key_size, dtype=operand)
        rotations = by_heads[0] * by_heads[1]

    # At most this many tiles of queries. Their splits' scratch memory is bounded by the device's
    # size, or by that of a decode.
    budget = tile.budget(form.kv_heads)
    tiles = min(
        sequences * cdiv(batch.longest_chunk * group, tile.queries),
        sequences + tokens * group // tile.queries,
    )
    most_splits = min(budget, 128, max(16 * budget // tiles, 16 if batch.decoding else 1))
    results = Results(
        outputs=queries.new_empty(tokens, heads, keys, most_splits, layout.value_size),
        log_sums=queries.new_empty(tokens, heads, keys, most_splits, dtype=torch.float32),
        counts=batch.lengths.new_empty(keys, sequences),
    )
    tasks = batch.lengths.new_empty(keys, budget + tiles, TASK_FIELDS.value)
    cut = {
        "window": window or 0,
        "keys": keys,
        "query_tile": tile.queries,
        "row_tile": tile.rows,
    }
    prepare[budget + tiles + rotations, keys](
        pool,
        step,
        sequences,
        strided(queries),
        rotated,
        tokens,
        budget,
        most_splits,
        tasks,
        budget + tiles,
        results.counts,
        head_tile=head_tile,
        sequence_tile=next_power_of_2(max(32, sequences, len(pool.keys))),  # one size an engine
        **cut,
        **shape,
        num_warps=1,
    )
    attend_splits[form.kv_heads * (budget + tiles), keys](
        pool,
        cache.layer,
        step,
        tasks,
        batch.blocks,
        batch.blocks.stride(0),
        strided(rotated),
        len(rotated) - tokens,
        results,
        most_splits,
        scale,
        **cut,
        **shape,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

    merged = Partial(
        queries.new_empty(tokens, heads, layout.value_size),
        results.log_sums.new_empty(tokens, heads),
    )
    merge_splits[by_heads](
        pool,
        step,
        sequences,
        results,
        most_splits,
        *merged,
        keys=keys,
        head_tile=head_tile,
        split_tile=16 if batch.decoding else 1,
        **shape,
        num_warps=2,
    )
    return merged
