"""What attention waits for: its plan and its rotated queries, side by side in one launch."""

import triton
import triton.language as tl

from keyturn_kernels.gpu.arguments import Pool, Step, Strided
from keyturn_kernels.gpu.plan import TASK_FIELDS, plan_splits
from keyturn_kernels.gpu.queries import rotate_queries


@triton.jit(do_not_specialize=["sequences", "tokens", "budget", "most_splits", "task_count"])
def prepare(
    pool: Pool,
    step: Step,
    sequences: tl.tensor,
    queries: Strided,
    rotated: tl.tensor,
    tokens: tl.tensor,
    budget: tl.tensor,
    most_splits: tl.tensor,
    tasks: tl.tensor,
    task_count: tl.tensor,
    split_counts: tl.tensor,
    head_tile: tl.constexpr,
    sequence_tile: tl.constexpr,
    window: tl.constexpr,
    keys: tl.constexpr,
    query_tile: tl.constexpr,
    row_tile: tl.constexpr,
    form: tl.constexpr,
    heads: tl.constexpr,
    decoding: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    if number < task_count:
        plan_splits(
            number,
            tasks + (tl.program_id(1) * task_count + number) * TASK_FIELDS,
            step,
            sequences,
            budget,
            most_splits,
            split_counts,
            window,
            keys,
            heads // form.kv_heads,
            sequence_tile,
            query_tile,
            row_tile,
            decoding,
        )
    else:
        number -= task_count
        rotate_queries(
            number,
            tokens,
            pool,
            step,
            sequences,
            queries,
            rotated,
            head_tile,
            form,
            heads,
            decoding,
        )
