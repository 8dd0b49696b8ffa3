"""Adapters' products on a CPU, for each adapter over its own rows.

vLLM's torch version copies an adapter's weights for every token, and gives rows that have no
adapter the last slot's.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Punica:
    """The part of vLLM's `PunicaWrapperBase` that linear layers use."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._rows: dict[int, Tensor] = {}  # by slot

    def update_metadata(self, mapping: Any, slots: list[int | None], *args: Any) -> None:
        numbers = np.asarray(mapping.index_mapping)
        self._rows = {
            slots.index(number): torch.from_numpy(np.flatnonzero(numbers == number))
            for number in set(mapping.index_mapping) - {0}
        }

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
    ) -> None:
        for slot, rows in self._rows.items():
            inputs = x[rows]
            pairs = zip(lora_a_stacked, lora_b_stacked, strict=True)
            changes = [inputs @ a[slot, 0].T @ b[slot, 0].T for a, b in pairs]
            y.index_add_(0, rows, torch.cat(changes, dim=1), alpha=scale)
