"""The Triton kernels, compiled for an H100."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from keyturn_kernels.gpu import tiling
from keyturn_kernels.gpu.geometry import geometry_of
from tests.support.sm90 import CASES, WITH_PREFILL

pytestmark = pytest.mark.slow

REGISTERS, SHARED_BYTES = 65536, 227 * 1024
USUAL = {"latent-bf16", "128-bf16", "64-fp8"}
DECODE = {"_write", "prepare", "attend_splits", "merge_splits"}


def compiled(case):
    command = [sys.executable, "-m", "tests.support.sm90", case]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    phases = {"decode": {}, "prefill": {}}
    for kernel in map(json.loads, run.stdout.splitlines()):
        phases[kernel["phase"]][kernel["kernel"]] = kernel
    return phases


def spilling(kernels):
    return [name for name, kernel in kernels.items() if kernel["stack_bytes"]]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case in USUAL else pytest.mark.long)
        for case in CASES
        if case != "spilling"
    ],
)
def test_kernels_compile_and_fit_and_decode_spills_no_register(case):
    phases, (layout, (heads, kv_heads), _) = compiled(case), CASES[case]
    assert phases["decode"].keys() == DECODE
    assert phases["prefill"].keys() == (DECODE | {"_attend_new"} if case in WITH_PREFILL else set())
    assert spilling(phases["decode"]) == []
    assert all(kernel["shared_bytes"] <= SHARED_BYTES for kernel in phases["prefill"].values())

    attend, tiles = phases["decode"]["attend_splits"], tiling.for_decode(layout, heads // kv_heads)
    assert attend["registers"] * attend["threads"] * tiles.resident <= REGISTERS
    assert attend["shared_bytes"] * tiles.resident <= SHARED_BYTES

    # A poor register layout has several threads compute one block, which only this would show.
    strips = geometry_of(layout, kv_heads).strips
    blocks = sum(-(-tiles.rows * s.blocks.value // attend["threads"]) for s in strips)
    rotations = sum(n for name, n in attend["instructions"].items() if name.startswith("SHF.L.W"))
    expected = blocks * layout.rounds * 16 * layout.sealed
    assert 0.85 * expected <= rotations <= expected + 16


def test_control_a_tile_too_large_spills():
    assert spilling(compiled("spilling")["decode"]) == ["attend_splits"]
