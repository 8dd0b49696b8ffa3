"""Cutting contexts into splits, in proportion to their work, so that a long one holds up no batch.

This runs on the device, where the lengths are. It is not part of the attention kernel because
values which that loads stay in uniform registers, and ones that it sums up would not.
"""

import triton
import triton.language as tl

from keyturn_kernels.gpu.arguments import NO_KEY, Step, chunk_of

TASK_FIELDS = tl.constexpr(5)


@triton.jit
def load_task(tasks: tl.tensor, number: tl.tensor) -> tl.tuple:
    """A sequence or -1, the first query of a tile, a split's number, and its start and end."""
    task = tasks + number * TASK_FIELDS
    return tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)


@triton.jit
def plan_splits(
    number: tl.tensor,
    task: tl.tensor,
    step: Step,
    sequences: tl.tensor,
    budget: tl.tensor,
    most_splits: tl.tensor,
    split_counts: tl.tensor,
    window: tl.constexpr,
    keys: tl.constexpr,
    group: tl.constexpr,
    sequence_tile: tl.constexpr,
    query_tile: tl.constexpr,
    row_tile: tl.constexpr,
    decoding: tl.constexpr,
) -> None:
    """Each program works out the whole plan, and stores one task of it."""
    is_shared, every = tl.program_id(1), tl.arange(0, sequence_tile)
    listed = every < sequences
    sequence = tl.where(listed, every, 0)
    _, new, older = chunk_of(step, sequence)
    live = listed & (new > 0) & (tl.load(step.key_rows + sequence) != NO_KEY)
    starts = tl.maximum(0, older - window + 1) if window > 0 else older * 0
    ends = tl.where(live, older + decoding, starts)
    tiles = tl.cdiv(new * group, query_tile)
    fair = (tl.sum((ends - starts).to(tl.int64) * tiles) // (budget * row_tile) + 1) * row_tile
    if keys == 2:
        boundaries = tl.load(step.shared_lengths + sequence)
        starts = tl.where(is_shared == 1, starts, tl.maximum(starts, boundaries))
        ends = tl.where(is_shared == 1, tl.minimum(ends, boundaries), ends)
    counts = (ends - starts) // tl.minimum(fair, 1 << 30).to(tl.int32)
    counts = tl.where(ends > starts, tl.minimum(tl.maximum(counts, 1), most_splits), 0)
    if number == 0:
        tl.store(split_counts + is_shared * sequences + every, counts, listed)

    # What this task would be in each sequence. It falls within one at most.
    within = number - (tl.cumsum(counts * tiles) - counts * tiles)
    mine = (within >= 0) & (within < counts * tiles)
    counts = tl.maximum(counts, 1)
    firsts, splits = within // counts * query_tile, within % counts
    shares = tl.cdiv(ends - starts, counts * row_tile) * row_tile
    starts += splits * shares
    ends = tl.minimum(ends, starts + shares)
    if window > 0:
        starts = tl.maximum(starts, older + firsts // group - window + 1)
    fields = every, firsts, splits, starts, ends
    for i in tl.static_range(TASK_FIELDS):
        tl.store(task + i, tl.max(tl.where(mine, fields[i], -1)))
