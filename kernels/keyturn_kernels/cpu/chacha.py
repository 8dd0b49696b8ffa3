"""ChaCha for numba, sixteen blocks at once in vector lanes.

LLVM vectorises the rounds unaided, but not the transposition into keystream order, which then
takes most of the time. So this spells out the vectors.
"""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, for_range, unpack_tuple
from numba.extending import intrinsic
from numpy.typing import NDArray

from keyturn_kernels.chacha import CONSTANTS, DOUBLE_ROUND, quarter_round
from keyturn_kernels.cpu.vectors import WORD, address, compiled, fetch, spread

LANES = 16
_VECTOR = ir.VectorType(WORD, LANES)

Words = NDArray[np.uint32]


@intrinsic
def _xor_blocks(
    _: Any, key: Any, layer: Any, rounds: Any, numbers: Any, arrays: Any, start: Any
) -> Any:
    """The blocks with the sixteen `numbers` from `start` on. `arrays` are as in `xor_blocks`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        key, layer, rounds, numbers, arrays, start = arguments
        first = builder.mul(start, start.type(16))
        source, target, ahead = (
            address(builder, array, first, LANES) for array in unpack_tuple(builder, arrays)
        )
        pairs = builder.load(address(builder, numbers, start, LANES), align=8)
        halves = builder.bitcast(pairs, ir.VectorType(WORD, 2 * LANES))
        secret = builder.load(address(builder, key, WORD(0), 8), align=4)
        initial = [
            *(_VECTOR([constant] * LANES) for constant in CONSTANTS),
            *(builder.shuffle_vector(secret, secret, _VECTOR([i] * LANES)) for i in range(8)),
            *(builder.shuffle_vector(halves, halves, _VECTOR([*range(i, 32, 2)])) for i in (0, 1)),
            spread(builder, builder.trunc(layer, WORD), LANES),
            _VECTOR(None),
        ]
        variables = [alloca_once_value(builder, word) for word in initial]
        with for_range(builder, builder.lshr(rounds, start.type(1))) as loop:
            # A few lines in each double round. All at once, they would stall it.
            for i, lines in product(range(3), (ahead, target)):
                line = builder.add(builder.mul(loop.index, start.type(3)), start.type(i))
                fetch(builder, builder.gep(lines, [line]))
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
        for i, block in enumerate(x):
            words = builder.load(builder.gep(source, [WORD(i)]), align=4)
            builder.store(builder.xor(words, block), builder.gep(target, [WORD(i)]), align=4)

    return types.void(key, types.int64, types.int64, numbers, arrays, types.int64), generate


@compiled
def xor_blocks(
    key: Words,
    layer: int,
    rounds: int,
    nonces: NDArray[np.int64],
    source: Words,
    target: Words,
    ahead: Words,
) -> None:
    """`source` has a row of whole blocks for each nonce, and a multiple of `LANES` blocks in all.

    Meanwhile as many words of `ahead` are fetched from memory.
    """
    blocks = source.shape[1] // 16
    numbers = np.zeros(source.size // 16, np.int64)
    for row in range(len(nonces)):
        for block in range(blocks):
            numbers[np.uint64(row * blocks + block)] = nonces[row] + block
    for start in range(0, len(nonces) * blocks, LANES):
        _xor_blocks(key, layer, rounds, numbers, (source, target, ahead), start)
