"""Adapters in the worker: their weights in RAM, and vLLM's slots for them on the device."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from keyturn.engine.adapters.library import Piece


class Slots(LRUCacheWorkerLoRAManager):
    """It reads no file. The server sends weights, checked and scaled, before their requests."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.weights: dict[int, dict[str, dict[str, torch.Tensor]]] = {}

    def modules(self) -> dict[str, tuple[int, int]]:
        """By transformers' names, where vLLM fuses several layers into one."""
        manager, shapes = self._adapter_manager, {}
        for fused, layer in manager.modules.items():
            names = manager.packed_modules.get(fused, [fused])
            for name, a, b in zip(names, layer.lora_a_stacked, layer.lora_b_stacked, strict=True):
                shapes[name] = b.shape[-2], a.shape[-1]
        return shapes

    def load(self, number: int, pieces: Iterable[Piece]) -> None:
        weights = self.weights.setdefault(number, {})
        for module, side, shape, data in pieces:
            values = np.frombuffer(data, np.float32).reshape(shape)
            tensor = torch.tensor(values, dtype=self.lora_config.lora_dtype, device="cpu")
            weights.setdefault(module, {})[side] = tensor

    def drop(self, number: int) -> None:
        manager = self._adapter_manager
        if number in manager.lora_index_to_id:  # vLLM would leave the weights in their slot
            slot = manager.lora_index_to_id.index(number)
            for layer in manager.modules.values():
                layer.reset_lora(slot)
        self.remove_adapter(number)
        self.weights.pop(number, None)

    def _apply_adapters(self, requests: set[Any]) -> None:
        # Those that have a slot come first, so that none of them loses it to a newcomer.
        placed = self.list_adapters()
        for request in sorted(requests, key=lambda request: request.lora_int_id not in placed):
            self.add_adapter(request)

    def _load_adapter(self, request: Any) -> LoRAModel:
        if not (weights := self.weights.get(request.lora_int_id)):
            # Only a request whose client has left can outlive its adapter, and that must not raise.
            return self._adapter_manager.create_dummy_lora(request.lora_int_id, 1, {})
        layers = {
            module: LoRALayerWeights(module, len(pair["A"]), 1, pair["A"], pair["B"], scaling=1)
            for module, pair in weights.items()
        }
        return LoRAModel(request.lora_int_id, self.lora_config.max_lora_rank, layers)
