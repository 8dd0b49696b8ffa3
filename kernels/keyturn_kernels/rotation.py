"""A secret orthogonal transform for each key and layer: sign flips between Hadamard mixings.

It takes three signs a dimension to hold, where a dense matrix would take a whole row.
"""

import hashlib
from functools import cache

import torch
from torch import Tensor

KEY_BYTES = 32
FLIPS = 3


def derive_signs(key: bytes, layers: int, head_size: int) -> Tensor:
    """The ±1 factors of a key's rotations, `[layers, 2, FLIPS, head_size]`: for K, then for V."""
    if len(key) != KEY_BYTES:
        raise ValueError(f"a cache key has {KEY_BYTES} bytes")
    stream = hashlib.shake_256(b"keyturn rotation v1" + key).digest(layers * 2 * FLIPS * head_size)
    bits = torch.frombuffer(bytearray(stream), dtype=torch.int8) & 1
    return (1 - 2 * bits).view(layers, 2, FLIPS, head_size)


def rotate(rows: Tensor, signs: Tensor) -> Tensor:
    """Rotate `[tokens, heads, size]` by each token's `[tokens, FLIPS, size]` signs, in float32."""
    mixer = _mixer(rows.shape[-1], rows.device)
    first, *others = signs[:, None].float().unbind(2)
    rows = rows * first
    for flip in others:
        rows = (rows @ mixer).mul_(flip)
    return rows


def unrotate(rows: Tensor, signs: Tensor) -> Tensor:
    """Undo `rotate`. Every factor is its own inverse, so only their order changes."""
    return rotate(rows, signs.flip(1))


@cache
def _mixer(size: int, device: torch.device) -> Tensor:
    """Symmetric, orthogonal and free of zeros: Hadamard's, times a reflection for odd factors."""
    odd = size // (size & -size)
    matrix = torch.eye(odd, dtype=torch.float64, device="cpu") - 2 / odd
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) / 2**0.5, matrix)
    return matrix.to(device, torch.float32)
