"""NumPy versions of the kernels that lay out each step, which take 7 ms a request if interpreted.

They rest on what the engine never changes: one group of layers that keep all their blocks, one
process, and no speculation, so that a request samples one token at most.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.block_table import BlockTables


def _chunks(requests: Tensor, starts: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each request's first token in the batch, and its count of them."""
    bounds = starts.numpy()[: len(requests) + 1]
    return bounds[:-1], np.diff(bounds)


def lay_out_positions(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    (firsts, new), older = _chunks(requests, starts), computed.numpy()[requests.numpy()]
    lengths.zero_().numpy()[: len(requests)] = older + new
    shifts = np.repeat(older - firsts, new)
    positions.numpy()[: len(shifts)] = np.arange(len(shifts)) + shifts


def feed_back_samples(
    inputs: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *speculation: Any,
) -> Tensor:
    """Gives the places of the tokens that need logits."""
    lasts = starts[1 : len(requests) + 1].long() - 1
    answering = lengths[: len(requests)] > prompt_lengths[requests]
    inputs[lasts[answering]] = last_sampled.view(-1)[requests[answering]].to(inputs.dtype)
    return lasts


def count_samples(
    sampled: Tensor,
    lengths: Tensor,
    first_logits: Tensor,
    requests: Tensor,
    prompt_lengths: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    sampled.copy_(lengths[: len(requests)] >= prompt_lengths[requests])
    return sampled, torch.zeros_like(sampled)


def record_samples(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    tokens: Tensor,
    sampled: Tensor,
    rejected: Tensor,
    starts: Tensor,
    history: Tensor,
    totals: Tensor,
    *speculation: Any,
) -> None:
    computed.numpy()[requests.numpy()] += _chunks(requests, starts)[1]
    answered = sampled.numpy() > 0
    rows, new = requests.numpy()[answered], tokens.numpy()[answered, 0]
    last_sampled.view(-1).numpy()[rows] = history.numpy()[rows, totals.numpy()[rows]] = new
    totals.numpy()[rows] += 1
    if token_counts is not None:
        token_counts.numpy()[rows, new] += 1


class CpuBlockTables(BlockTables):
    def gather_block_tables(
        self, idx_mapping: Tensor, num_reqs_padded: int, **windows: Any
    ) -> tuple[Tensor]:
        (table,), (gathered,) = self.block_tables, self.input_block_tables
        return (torch.index_select(table.gpu, 0, idx_mapping, out=gathered[:num_reqs_padded]),)

    def compute_slot_mappings(
        self, requests: Tensor, starts: Tensor, positions: Tensor, num_tokens_padded: int
    ) -> Tensor:
        (table,), (size,) = self.block_tables, self.block_sizes
        owners = np.repeat(requests.numpy(), _chunks(requests, starts)[1])
        blocks, offsets = np.divmod(positions.numpy()[: len(owners)], size)
        slots: Tensor = self.slot_mappings.fill_(PAD_SLOT_ID)[:, :num_tokens_padded]
        slots.numpy()[0, : len(owners)] = table.gpu.numpy()[owners, blocks] * size + offsets
        return slots


OVERRIDES: dict[str, Callable[..., Any]] = {
    "vllm.v1.worker.gpu.input_batch.prepare_pos_seq_lens": lay_out_positions,
    "vllm.v1.worker.gpu.input_batch.combine_sampled_and_draft_tokens": feed_back_samples,
    "vllm.v1.worker.gpu.input_batch.get_num_sampled_and_rejected": count_samples,
    "vllm.v1.worker.gpu.input_batch.post_update": record_samples,
}
