"""Compiles what the GPU kernels would launch on an H100, with no device. Prints one JSON line each.

Run as `python -m tests.support.sm90 [CASE...]`, in a process that does not interpret Triton.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from keyturn_kernels.gpu import tiling
from keyturn_kernels.layout import Layout
from tests.support.kernels import BF16, FP8, FP16, Sequences

MOONLIGHT = {"sizes": (512, 64), "latent": True}
CASES = {
    "latent-bf16": (Layout(dtype=BF16, **MOONLIGHT), (16, 1), {}),
    "latent-fp8": (Layout(dtype=FP8, **MOONLIGHT), (16, 1), {"shared": [16, 0]}),
    "64-fp8": (Layout((64, 64), FP8), (9, 3), {}),
    "96-fp16": (Layout((96, 96), FP16), (32, 32), {"window": 2047}),
    "128-bf16": (Layout((128, 128), BF16), (32, 8), {"shared": [16, 0], "window": 4096}),
    "128-rotated": (Layout((128, 128), BF16, "rotated"), (32, 8), {}),
    "256-bf16": (Layout((256, 256), BF16), (16, 8), {}),
    "spilling": (Layout((64, 64), BF16, "off"), (512, 1), {}),  # the control, in one huge tile
}
WITH_PREFILL = ("latent-bf16", "64-fp8", "96-fp16", "128-bf16", "256-bf16")


def compile_instead_of_launching(report):
    """Triton's own launcher specialises the arguments, and calls `triton.compile` on the target."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run = JITFunction.run
    JITFunction.run = lambda *args, warmup, **options: report(run(*args, warmup=True, **options))


def inspect(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([A-Z0-9_.]+)", listing)
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", listing)[1]),
        "shared_bytes": kernel.metadata.shared,
        "threads": 32 * kernel.metadata.num_warps,
        "instructions": dict(Counter(opcodes).most_common()),
    }


def main(cases):
    compiled = []
    compile_instead_of_launching(compiled.append)
    for case in cases:
        layout, heads, options = CASES[case]
        sequences = Sequences("gpu", layout, heads, [64, 64], **options)
        tiles = tiling.for_decode(layout, heads[0] // heads[1])
        if case == "spilling":
            tiles = replace(tiles, queries=512)
        for phase, new in (("decode", 1), ("prefill", 32))[: 1 + (case in WITH_PREFILL)]:
            with mock.patch.object(tiling, "for_decode", return_value=tiles):
                sequences.step([range(32, 32 + new)] * 2)
            for kernel in compiled:
                print(json.dumps({"case": case, "phase": phase, **inspect(kernel)}), flush=True)
            compiled.clear()


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
