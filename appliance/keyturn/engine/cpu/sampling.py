"""Torch versions of the sampling kernels that are slowest under Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch


def scale_by_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    each = temperature[expanded_idx_mapping.long()]
    logits /= each.where(each != 0, 1.0)[:, None]


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool = False,
) -> Tensor:
    """An argmax over noise, which unlike `multinomial` cannot raise on NaN and end the engine."""
    scores = logits.to(torch.float32, copy=True)
    if apply_temperature:
        scale_by_temperature(scores, expanded_idx_mapping, temperature)
    for row, request in enumerate(expanded_idx_mapping.tolist()):
        if temperature[request] != 0:
            # Seed and position alone fix the noise, whatever else is in the batch.
            noise = np.random.default_rng([int(seed[request]) % 2**64, int(pos[row])])
            uniform = torch.from_numpy(noise.random(scores.shape[1]))
            scores[row] -= uniform.log_().neg_().log_()
    return scores.argmax(dim=-1)


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(dim=-1).gather(-1, token_ids.long())


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    filtered: Tensor = apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)
    return filtered


def apply_grammar_masks(
    logits: Tensor,
    logits_stride: int,
    requests: Tensor,
    first_logits: Tensor,
    masks: Tensor,
    *sizes: int,
    **constants: int,
) -> None:
    """A request has one row of logits, since nothing speculates."""
    for request, mask in zip(requests.tolist(), masks.numpy(), strict=False):
        allowed = np.unpackbits(mask.view(np.uint8), count=logits.shape[1], bitorder="little")
        logits[first_logits[request]].masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)


OVERRIDES: dict[str, Callable[..., Any]] = {
    "vllm.v1.worker.gpu.structured_outputs._apply_grammar_bitmask_kernel": apply_grammar_masks,
    "vllm.v1.worker.gpu.sample.gumbel.apply_temperature": scale_by_temperature,
    "vllm.v1.worker.gpu.sample.gumbel.gumbel_sample": gumbel_sample,
    "vllm.v1.worker.gpu.sample.logprob.compute_token_logprobs": compute_token_logprobs,
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": apply_top_k_top_p,
}
