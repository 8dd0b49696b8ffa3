"""The secret rotation in numba, with Hadamard's butterflies in vector registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from keyturn_kernels.cpu.vectors import WORD, address, compiled, spread
from keyturn_kernels.rotation import FLIPS

Floats = NDArray[np.float32]
Integers = NDArray[Any]

MOST_LANES = 64


@intrinsic
def _flip_and_mix(_: Any, rows: Any, at: Any, signs: Any, first: Any, gain: Any, count: Any) -> Any:
    """`count` values from flat index `at` on, by the signs from `first` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, at, signs, first, gain, count = arguments
        for lanes in (4, 8, 16, 32, MOST_LANES):
            with builder.if_then(builder.icmp_signed("==", count, count.type(lanes))):
                place, floats = address(builder, rows, at, lanes), ir.VectorType(gain.type, lanes)
                flips = builder.load(address(builder, signs, first, lanes), align=1)
                factors = builder.fmul(builder.sitofp(flips, floats), spread(builder, gain, lanes))
                x = builder.fmul(builder.load(place, align=4), factors)
                for span in (1 << stage for stage in range(lanes.bit_length() - 1)):
                    partners = ir.VectorType(WORD, lanes)([i ^ span for i in range(lanes)])
                    sides = floats([-1.0 if i & span else 1.0 for i in range(lanes)])
                    own = builder.fmul(x, sides, flags=["contract"])
                    x = builder.fadd(
                        own, builder.shuffle_vector(x, x, partners), flags=["contract"]
                    )
                builder.store(x, place, align=4)

    return types.void(rows, types.int64, signs, types.int64, types.float32, types.int64), generate


@compiled
def rotate(rows: Floats, signs: Integers, start: int, first_size: int, inverse: bool) -> None:
    """In place. `rows` are the columns of cache rows from `start` on: one part or both."""
    width = rows.shape[1]
    cut = width if start else first_size
    for low, size in ((0, cut), (cut, width - cut)):
        if not size:
            continue
        run = size & -size
        lanes, gain = min(run, MOST_LANES), np.float32(run**-0.5)
        for flip in range(FLIPS):
            factors = signs[FLIPS - 1 - flip if inverse else flip, start + low :]
            for row in range(len(rows)):
                if flip == FLIPS - 1:
                    for i in range(size):
                        rows[row, np.uint64(low + i)] *= factors[i]
                    continue
                for i in range(0, size, lanes):
                    _flip_and_mix(rows, row * width + low + i, factors, i, gain, lanes)
            if size > lanes and flip < FLIPS - 1:
                for row in range(len(rows)):
                    _mix_across(rows[row, low : low + size], lanes, run)


@compiled
def _mix_across(row: Floats, span: int, run: int) -> None:
    """The butterflies too wide for registers, and the reflection across runs."""
    while span < run:
        for first in range(0, len(row), 2 * span):
            lows, highs = row[first:], row[first + span :]
            for i in range(span):
                lows[i], highs[i] = lows[i] + highs[i], lows[i] - highs[i]
        span *= 2
    runs = len(row) // run
    if runs > 1:
        for first in range(run):
            total = np.float32(0)
            for i in range(first, len(row), run):
                total += row[i]
            for i in range(first, len(row), run):
                row[i] = total * np.float32(2 / runs) - row[i]
