"""Softmax over tiles of scores, in base 2."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a query that has seen no row yet subtracts no infinity from another.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def weigh(scores: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The tile's weights, the factor by which earlier sums fade, and the new top and total."""
    highest = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - highest[:, None])
    fade = tl.exp2(top - highest)
    return weights, fade, highest, total * fade + tl.sum(weights, 1)


@triton.jit
def finish(top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The factor that normalises the sums, and the natural log-sum."""
    safe = tl.where(total == 0, 1.0, total)
    return 1 / safe, tl.where(total == 0, -float("inf"), (top + tl.log2(safe)) / LOG2_E)
