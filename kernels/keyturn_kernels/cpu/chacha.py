"""ChaCha for numba, sixteen blocks at once in vector lanes.

LLVM vectorises the rounds unaided, but not the transposition into keystream order, which then
takes most of the time. So this spells out the vectors; LLVM still picks the instructions.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import alloca_once_value, for_range, get_or_insert_function, voidptr_t
from numba.extending import intrinsic
from numpy.typing import NDArray

from keyturn_kernels.chacha import CONSTANTS, DOUBLE_ROUND, quarter_round

LANES = 16
_WORD = ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, LANES)

Words = NDArray[np.uint32]


@intrinsic
def _blocks(_: Any, key: Any, layer: Any, numbers: Any, rounds: Any, out: Any, start: Any) -> Any:
    """The blocks with the sixteen `numbers` from `start` on, to their places in `out`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def item(argument: int, index: Any) -> Any:
            array = context.make_array(signature.args[argument])
            return builder.gep(array(context, builder, arguments[argument]).data, [index])

        def vectors(first: Any, count: int) -> list[Any]:
            first = builder.bitcast(first, _VECTOR.as_pointer())
            return [builder.gep(first, [_WORD(i)]) for i in range(count)]

        def spread(word: Any) -> Any:
            vector = builder.insert_element(_VECTOR(None), word, _WORD(0))
            return builder.shuffle_vector(vector, vector, _VECTOR(None))

        start = arguments[5]
        pairs = [builder.load(half, align=8) for half in vectors(item(2, start), 2)]
        initial = [
            *(_VECTOR([constant] * LANES) for constant in CONSTANTS),
            *(spread(builder.load(item(0, _WORD(i)))) for i in range(8)),
            *(builder.shuffle_vector(*pairs, _VECTOR([*range(i, 32, 2)])) for i in range(2)),
            spread(builder.trunc(arguments[1], _WORD)),
            _VECTOR(None),
        ]
        variables = [alloca_once_value(builder, word) for word in initial]
        with for_range(builder, builder.lshr(arguments[3], start.type(1))):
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
        places = vectors(item(4, builder.mul(start, start.type(16))), LANES)
        for block, place in zip(x, places, strict=True):
            builder.store(block, place, align=4)

    return types.void(key, types.int64, numbers, types.int64, out, types.int64), generate


@intrinsic
def prefetch(_: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.bitcast(builder.gep(array.data, [arguments[1]]), voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [voidptr_t, _WORD, _WORD, _WORD])
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _WORD(0), _WORD(3), _WORD(1)])  # read, keep, data

    return types.void(words, types.int64), generate


@njit(cache=True)
def keystream(
    key: Words, layer: int, nonces: NDArray[np.int64], blocks: int, rounds: int, wanted: Words
) -> Words:
    """`[len(nonces), 16 * blocks]` words. Meanwhile as many of `wanted` are fetched from memory."""
    count = len(nonces) * blocks
    numbers, out = np.empty(count + LANES, np.int64), np.empty((count + LANES) * 16, np.uint32)
    for row in range(len(nonces)):
        for block in range(blocks):
            numbers[np.uint64(row * blocks + block)] = nonces[row] + block
    for start in range(0, count, LANES):
        for lane in range(LANES):
            prefetch(wanted, 16 * (start + lane))
        _blocks(key, layer, numbers, rounds, out, start)
    return out[: count * 16].reshape(len(nonces), 16 * blocks)
