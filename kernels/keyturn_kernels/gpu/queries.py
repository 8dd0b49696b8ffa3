"""Into a key's rotated space and back, with a program for a few heads of one token."""

import triton
import triton.language as tl

from keyturn_kernels.gpu.arguments import NO_KEY, Pool, Step, Strided, load, locate
from keyturn_kernels.gpu.rows import rotate
from keyturn_kernels.gpu.softmax import LOG2_E, LOWEST, finish, weigh
from keyturn_kernels.gpu.splits import Results


@triton.jit
def rotate_queries(
    number: tl.tensor,
    tokens: tl.tensor,
    pool: Pool,
    step: Step,
    sequences: tl.tensor,
    queries: Strided,
    rotated: tl.tensor,
    head_tile: tl.constexpr,
    form: tl.constexpr,
    heads: tl.constexpr,
    decoding: tl.constexpr,
) -> None:
    token, is_shared = number // tl.cdiv(heads, head_tile), tl.program_id(1)
    sequence, _, key_row = locate(step, sequences, token, decoding)
    if key_row == NO_KEY:
        return
    if is_shared == 1:
        if tl.load(step.shared_lengths + sequence) == 0:
            return
        key_row = tl.load(step.shared_key_rows + sequence)
    head = number % tl.cdiv(heads, head_tile) * head_tile + tl.arange(0, head_tile)
    rows = (is_shared * tokens + token).to(tl.int64) * heads + head
    for i in tl.static_range(form.key_parts):
        columns = tl.arange(0, form.parts[i].padded)
        inside = (head < heads)[:, None] & (columns < form.parts[i].size)[None, :]
        columns += form.parts[i].start
        values = load(queries, token, head, columns, inside).to(tl.float32)
        values = rotate(values, pool, key_row, form, i, False)
        tl.store(rotated + rows[:, None] * form.key_size + columns[None, :], values, inside)


@triton.jit(do_not_specialize=["sequences", "most_splits"])
def merge_splits(
    pool: Pool,
    step: Step,
    sequences: tl.tensor,
    results: Results,
    most_splits: tl.tensor,
    output: tl.tensor,
    log_sum: tl.tensor,
    keys: tl.constexpr,
    head_tile: tl.constexpr,
    split_tile: tl.constexpr,
    form: tl.constexpr,
    heads: tl.constexpr,
    decoding: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    sequence, _, key_row = locate(step, sequences, token, decoding)
    live = key_row != NO_KEY
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)
    rows, columns = (
        token.to(tl.int64) * heads + head,
        tl.arange(0, form.parts[form.value_part].padded),
    )
    real, inside = head < heads, columns < form.value_size
    top, total = tl.full([head_tile], LOWEST, tl.float32), tl.zeros([head_tile], tl.float32)
    merged = tl.zeros([head_tile, form.parts[form.value_part].padded], tl.float32)

    for is_shared in tl.static_range(keys):
        count = tl.load(results.counts + is_shared * sequences + sequence, live, 0)
        if is_shared:
            key_row = tl.load(step.shared_key_rows + sequence)
        if count > 0:
            sums = tl.zeros([head_tile, form.parts[form.value_part].padded], tl.float32)
            for first in range(0, count, split_tile):
                split = first + tl.arange(0, split_tile)[None, :]
                places = (rows[:, None] * keys + is_shared) * most_splits + split
                used = real[:, None] & (split < count)
                scores = tl.load(results.log_sums + places, used, -float("inf"))
                weights, fade, top, total = weigh(scores * LOG2_E, top, total)
                # An empty split has stored no output.
                stored = (scores != -float("inf"))[:, :, None] & inside[None, None, :]
                place = results.outputs + places[:, :, None] * form.value_size
                values = tl.load(place + columns[None, None, :], stored, 0.0).to(tl.float32)
                sums = sums * fade[:, None] + tl.sum(weights[:, :, None] * values, 1)
                merged *= fade[:, None]
            merged += rotate(sums, pool, key_row, form, form.value_part, True)

    factor, natural = finish(top, total)
    tl.store(log_sum + rows, natural, real)
    place = output + rows[:, None] * form.value_size + columns[None, :]
    tl.store(place, merged * factor[:, None], real[:, None] & inside[None, :])
