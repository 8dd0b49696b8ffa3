"""ChaCha for numba, sixteen blocks at once in vector lanes.

LLVM vectorises the rounds unaided, but not the transposition into keystream order, which then
takes most of the time. So this spells out the vectors; LLVM still picks the instructions.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import intrinsic
from numpy.typing import NDArray

from keyturn_kernels.chacha import CONSTANTS, DOUBLE_ROUND, quarter_round

LANES = 16
_WORD = ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, LANES)
_CONSTANTS = np.array(CONSTANTS, np.uint32)

Words = NDArray[np.uint32]


@intrinsic
def _blocks(_: Any, state: Any, double_rounds: Any, out: Any, start: Any) -> Any:
    """From `state[word, lane]` to sixteen whole blocks at `out[start:]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def vectors(index: int, offset: Any) -> list[Any]:
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            first = builder.bitcast(builder.gep(array.data, [offset]), _VECTOR.as_pointer())
            return [builder.gep(first, [_WORD(i)]) for i in range(16)]

        initial = [builder.load(word, align=4) for word in vectors(0, _WORD(0))]
        variables = [alloca_once_value(builder, word) for word in initial]
        with for_range(builder, arguments[1]):
            x = [builder.load(variable) for variable in variables]
            for words in DOUBLE_ROUND:
                for grown, added, mixed, bits in quarter_round(*words):
                    x[grown] = builder.add(x[grown], x[added])
                    word = builder.xor(x[mixed], x[grown])
                    left, right = _VECTOR([bits] * LANES), _VECTOR([32 - bits] * LANES)
                    x[mixed] = builder.or_(builder.shl(word, left), builder.lshr(word, right))
            for word, variable in zip(x, variables, strict=True):
                builder.store(word, variable)
        x = [builder.add(builder.load(v), word) for v, word in zip(variables, initial, strict=True)]

        # Four perfect shuffles transpose 16 by 16.
        zips = [_VECTOR([half + i // 2 + LANES * (i % 2) for i in range(LANES)]) for half in (0, 8)]
        for _ in range(4):
            x = [builder.shuffle_vector(x[i], x[i + 8], mask) for i in range(8) for mask in zips]
        for block, place in zip(x, vectors(2, arguments[3]), strict=True):
            builder.store(block, place, align=4)

    return types.void(state, types.intp, out, types.intp), generate


@njit(cache=True)
def keystream(key: Words, layer: int, nonces: NDArray[np.int64], blocks: int, rounds: int) -> Words:
    """`[len(nonces), 16 * blocks]` words."""
    count = len(nonces) * blocks
    out = np.empty((count + LANES) * 16, np.uint32)
    state = np.empty((16, LANES), np.uint32)
    for word in range(16):
        value = _CONSTANTS[word] if word < 4 else key[word - 4] if word < 12 else 0
        for lane in range(LANES):
            state[word, lane] = layer if word == 14 else value
    row = block = 0
    for first in range(0, count, LANES):
        for lane in range(min(LANES, count - first)):
            state[12, lane], state[13, lane] = (nonces[row] + block) & 0xFFFFFFFF, nonces[row] >> 32
            row, block = (row + 1, 0) if block + 1 == blocks else (row, block + 1)
        _blocks(state, rounds // 2, out, first * 16)
    return out[: count * 16].reshape(len(nonces), 16 * blocks)
