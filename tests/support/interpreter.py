"""Triton's interpreter, mended where it differs from a GPU."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def convert(data, source, target, rounding=None):
    """The interpreter's own truncates to bfloat16, and drops the carry when it rounds to FP8."""
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(TYPES[source])
    converted = values.float().to(TYPES[target]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))


def dot(builder, a, b, sums, *precision):
    """The interpreter's own multiplies the bits of bfloat16 as integers."""
    a, b = (convert(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (a, b))
    return interpreter.TensorHandle(a @ b + sums.data, sums.dtype.scalar)


def call(function, *args, **kwargs):
    """The interpreter's own patches the language anew at each call, which is slow."""
    if not vars(function).setdefault("is_patched", False):
        interpreter._patch_lang(function.fn)
        function.is_patched = True
    return function.rewrite()(*args, **kwargs)


def mend():
    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpretedFunction.__call__ = call
