"""Mixtures of experts in plain torch, since vLLM's fused kernels need a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from keyturn.engine.cpu.products import linear


class Experts(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def forward_native(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert in torch.unique(topk_ids).tolist():
            tokens, choices = torch.where(topk_ids == expert)
            gate, up = linear(x[tokens], layer.w13_weight[expert]).chunk(2, -1)
            result = linear(silu(gate) * up, layer.w2_weight[expert])
            output.index_add_(0, tokens, result.float() * topk_weights[tokens, choices, None])
        return output.to(x.dtype)


CustomOp.register_oot(Experts, name="UnquantizedFusedMoEMethod")
