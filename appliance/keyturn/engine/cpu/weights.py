"""Quantised weights on a CPU: expanded as they load, so they run but save no memory."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from keyturn.engine.quantisation import Fp8, method_of

AWQ_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)  # of eight columns
FACTORS = ("qzeros", "scales", "weight_scale", "weight_scale_inv")
UNUSED = ("input_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale")


def expand_awq(packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    """`packed` is [inputs, outputs / 8]. The others have a row for each group of inputs."""
    weights, zeros = ((x[..., None] >> AWQ_SHIFTS & 15).flatten(1) for x in (packed, zeros))
    groups = torch.unflatten(weights, 0, (len(scales), -1))
    return ((groups - zeros[:, None]) * scales[:, None].float()).flatten(0, 1).T


def expand_fp8(weight: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Tensor:
    if block is None:
        return weight.float() * scales.float().view(-1, 1)
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, block, strict=True))
    return weight.float() * scales.float()[rows[:, None], columns]


class Loader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="safetensors"))

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        method = method_of(Path(model_config.model))
        # Mapped, not read. A weight and its scales may lie in different files.
        stored = dict(super().get_all_weights(model_config, model))
        for name, tensor in stored.items():
            module, _, kind = name.rpartition(".")
            if kind == "qweight":
                factors = stored[f"{module}.qzeros"], stored[f"{module}.scales"]
                yield f"{module}.weight", expand_awq(tensor, *factors)
            elif isinstance(method, Fp8) and tensor.dtype == torch.float8_e4m3fn:
                block = method.weight_block_size
                scales = stored[f"{module}.weight_scale{'_inv' if block else ''}"]
                yield name, expand_fp8(tensor, scales, block)
            elif kind not in FACTORS + UNUSED:
                yield name, tensor


register_model_loader("keyturn_expanded")(Loader)
