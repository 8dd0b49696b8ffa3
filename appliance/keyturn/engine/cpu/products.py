"""Products of 16-bit matrices. A CPU with no instructions for them takes six times as long."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FEW_ROWS = 8  # for which widening the weights costs more than it saves
SLICE_ROWS = 512  # of weights, so that the wide copy stays in the CPU's cache
_IS_NATIVE = {
    torch.float32: True,
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _IS_NATIVE[x.dtype] or x.shape[:-1].numel() < FEW_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    wide = x.float()
    product = torch.cat([wide @ rows.float().T for rows in torch.split(weight, SLICE_ROWS)], -1)
    return (product if bias is None else product + bias).to(x.dtype)


OVERRIDES: dict[str, Callable[..., Any]] = {
    "vllm.model_executor.layers.utils.default_unquantized_gemm": (
        lambda layer, *operands: linear(*operands)
    ),
}
