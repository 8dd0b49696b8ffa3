"""Pieces for spelling out vector code where LLVM does not find it. It still picks instructions."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import get_or_insert_function, voidptr_t
from numba.extending import intrinsic

WORD = ir.IntType(32)
_DATA = 4  # among the fields of numba's arrays

# Sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning.
compiled = njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def address(builder: Any, array: Any, index: Any, lanes: int) -> Any:
    """Of the vector that begins at a flat `index` of a contiguous array."""
    first = builder.gep(builder.extract_value(array, _DATA), [index])
    return builder.bitcast(first, ir.VectorType(first.type.pointee, lanes).as_pointer())


def spread(builder: Any, value: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, WORD(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(WORD, lanes)(None))


def fetch(builder: Any, place: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [voidptr_t, WORD, WORD, WORD])
    function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    hints = WORD(0), WORD(3), WORD(1)  # read, keep, data
    builder.call(function, [builder.bitcast(place, voidptr_t), *hints])


@intrinsic
def prefetch(_: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        fetch(builder, address(builder, arguments[0], arguments[1], 1))

    return types.void(words, types.int64), generate
