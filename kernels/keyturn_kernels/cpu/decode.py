"""Decode attention in numba. Rows are unsealed a page at a time, in the processor's own cache."""

import numpy as np
from numba import njit, prange

from keyturn_kernels.cpu.rotation import Floats, Integers, rotate
from keyturn_kernels.cpu.rows import Format, Pool, Step, decode, open_page
from keyturn_kernels.cpu.vectors import compiled
from keyturn_kernels.interface import NO_KEY

SPLIT_ROWS = 256


@compiled
def plan(step: Step, kv_heads: int, window: int) -> Integers:
    """A task is a sequence, a head, a key row, and a first and an end position."""
    tasks = []
    for sequence, own_key in enumerate(step.key_rows):
        length, shared = int(step.lengths[sequence]), int(step.shared_lengths[sequence])
        start = max(0, length - window) if window else 0
        while own_key != NO_KEY and start < length:
            end = min(start + SPLIT_ROWS, length, shared if start < shared else length)
            key_row = np.int64(step.shared_key_rows[sequence] if start < shared else own_key)
            for head in range(kv_heads):
                tasks.extend([sequence, head, key_row, start, end])
            start = end
    return np.array(tasks).reshape(-1, 5)


@njit(cache=True, parallel=True)
def run(
    tasks: Integers,
    pool: Pool,
    form: Format,
    blocks: Integers,
    queries: Floats,
    outputs: Floats,
    log_sums: Floats,
    threads: int,
) -> None:
    for thread in prange(threads):  # tasks are dealt in turn, since their sizes come in runs
        for i in range(np.int64(thread), len(tasks), threads):
            _attend(tasks[i], pool, form, blocks, queries, outputs[i], log_sums[i])


@compiled
def merge(
    tasks: Integers, outputs: Floats, log_sums: Floats, output: Floats, log_sum: Floats
) -> None:
    for i in range(len(tasks)):
        sequence, head = tasks[i, 0], tasks[i, 1]
        for member in range(outputs.shape[1]):
            total = np.logaddexp(log_sum[sequence, head, member], log_sums[i, member])
            log_sum[sequence, head, member] = total
            share, merged = np.exp(log_sums[i, member] - total), output[sequence, head, member]
            for d in range(len(merged)):
                merged[d] += share * (outputs[i, member, d] - merged[d])


@compiled
def _attend(
    task: Integers,
    pool: Pool,
    form: Format,
    blocks: Integers,
    all_queries: Floats,
    output: Floats,
    log_sum: Floats,
) -> None:
    """`all_queries` is `[sequences, kv_heads, group, key size]`, and scaled already."""
    sequence, head, key_row, position, end = task[0], task[1], task[2], task[3], task[4]
    queries, signs = all_queries[sequence, head].copy(), pool.signs[key_row]
    group = len(queries)
    if form.rotated:
        rotate(queries, signs, np.int64(0), form.first_size, np.bool_(False))

    top, total = np.full(group, -np.inf, np.float32), np.zeros(group, np.float32)
    weights = np.empty((group, form.block_size), np.float32)
    table, opened = blocks[sequence], np.empty((form.block_size, form.row_words), np.uint32)
    while position < end:
        rows = decode(open_page(pool, form, table, head, key_row, position, end, opened), form)
        count = len(rows)
        position += count
        _score(queries, rows, weights)
        for member in range(group):
            highest = top[member]
            for row in range(count):
                highest = max(highest, weights[member, row])
            if highest > top[member]:
                fade, top[member] = np.exp(top[member] - highest), highest
                total[member] *= fade
                for d in range(form.value_size):
                    output[member, d] *= fade
            for row in range(form.block_size):
                weights[member, row] = np.exp(weights[member, row] - highest) if row < count else 0
                total[member] += weights[member, row]
        _accumulate(output, weights, rows, np.uint64(form.value_start))

    for member in range(group):
        for d in range(form.value_size):
            output[member, d] /= total[member]
        log_sum[member] = top[member] + np.log(total[member])
    if form.rotated:
        rotate(output, signs, form.value_start, form.first_size, np.bool_(True))


@compiled
def _four(first: int, count: int) -> tuple[np.uint64, ...]:
    """Rows go four at a time, for fewer loads. Past the end, the last one stands in."""
    b, c, d = min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
    return np.uint64(first), np.uint64(b), np.uint64(c), np.uint64(d)


@compiled
def _score(queries: Floats, rows: Floats, scores: Floats) -> None:
    for first in range(0, len(rows), 4):
        a, b, c, d = _four(first, len(rows))
        for member in range(len(queries)):
            w = x = y = z = np.float32(0)
            for i in range(queries.shape[1]):
                query = queries[member, i]
                w, x = w + query * rows[a, i], x + query * rows[b, i]
                y, z = y + query * rows[c, i], z + query * rows[d, i]
            scores[member, a], scores[member, b], scores[member, c], scores[member, d] = w, x, y, z


@compiled
def _accumulate(output: Floats, weights: Floats, rows: Floats, start: np.uint64) -> None:
    for first in range(0, len(rows), 4):
        a, b, c, d = _four(first, len(rows))
        for member in range(len(output)):
            w, x = weights[member, first], weights[member, first + 1]
            y, z = weights[member, first + 2], weights[member, first + 3]
            for i in range(output.shape[1]):
                j = start + np.uint64(i)
                output[member, i] += (
                    w * rows[a, j] + x * rows[b, j] + y * rows[c, j] + z * rows[d, j]
                )
