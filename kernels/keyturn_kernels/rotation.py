"""A secret orthogonal transform for each key, layer and part: sign flips between fixed mixings.

It takes three signs a dimension to hold, where a dense matrix would take a whole row.
"""

from functools import cache

import torch
from torch import Tensor

FLIPS = 3


def rotate(rows: Tensor, signs: Tensor) -> Tensor:
    """Rotate `[..., size]` by `[FLIPS, size]` signs, in float32."""
    mixer = _mixer(rows.shape[-1], rows.device)
    first, *others = signs.float()
    rows = rows * first
    for flip in others:
        rows = (rows @ mixer).mul_(flip)
    return rows


def unrotate(rows: Tensor, signs: Tensor) -> Tensor:
    """Undo `rotate`. Every factor is its own inverse, so only their order changes."""
    return rotate(rows, signs.flip(0))


@cache
def _mixer(size: int, device: torch.device) -> Tensor:
    """Symmetric, orthogonal and free of zeros: Hadamard's matrix within runs of a power of two,
    and a reflection across the odd number of them."""
    runs = size // (size & -size)
    hadamard = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(hadamard) * runs < size:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]) / 2**0.5, hadamard)
    reflection = 2 / runs - torch.eye(runs, dtype=torch.float64, device="cpu")
    return torch.kron(reflection, hadamard).to(device, torch.float32)
