"""From vLLM's description of a forward pass to the kernels' batches."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from keyturn_kernels.interface import NO_KEY, Batch, Shared


@dataclass(frozen=True)
class Step:
    """What all layers share: the decodes and the prefills, each with its share of the tokens."""

    batches: list[tuple[slice, Batch]]
    num_decode_tokens: int  # vLLM's latent layer reads this


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layers = self.vllm_config.compilation_config.static_forward_context
        self._keys = layers[self.layer_names[0]].impl.keys
        words, sharing = self._keys.table.words, self.vllm_config.additional_config["sharing"]
        self._key_rows, self._shared_tokens = (
            words.new_empty(len(words)),
            words.new_empty(len(words)),
        )
        self._shared_rows = words.new_full([len(words)], self._keys.shared_row)
        # For all batches or none, as kernels are compiled and graphs captured before any request.
        self._shares = bool(sharing["pool_q"] or sharing["catalogue"])

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        given = common_attn_metadata
        count, starts = given.num_reqs, given.query_start_loc_cpu.tolist()
        rows = self._keys.key_rows(given.req_idx.tolist())
        rows += [NO_KEY] * (count - len(rows))  # a graph's padding
        key_rows = _upload(rows, self._key_rows)
        shared_tokens = _upload(self._keys.shared_tokens(rows), self._shared_tokens)

        # vLLM puts decodes first. Graphs replay them, so their tensors must stay where they are.
        chunks = [starts[i + 1] - starts[i] for i in range(count)]
        decodes = next((i for i, chunk in enumerate(chunks) if chunk > 1), count)
        batches = []
        if decodes:
            first = slice(decodes)
            batch = Batch(
                starts=given.query_start_loc[: decodes + 1],
                lengths=given.seq_lens[first],
                blocks=given.block_table_tensor[first],
                key_rows=key_rows[first],
                slots=given.slot_mapping[first],
                longest_chunk=1,
                shared=self._shared(shared_tokens[first]),
            )
            batches.append((first, batch))
        if decodes < count:
            rest, tokens = slice(decodes, count), slice(starts[decodes], starts[count])
            # vLLM's warm-up has no key and no context, yet must compile the kernels for one.
            lengths = given.seq_lens_cpu_upper_bound[rest].tolist()
            has_context = lengths != chunks[rest] or NO_KEY in rows[rest]
            # Copies are aligned, where Triton would compile anew for a slice that is not.
            batch = Batch(
                starts=given.query_start_loc[decodes : count + 1] - tokens.start,
                lengths=given.seq_lens[rest].clone(),
                blocks=given.block_table_tensor[rest].clone(),
                key_rows=key_rows[rest].clone(),
                slots=given.slot_mapping[tokens].clone(),
                longest_chunk=max(chunks),
                has_context=has_context,
                shared=self._shared(shared_tokens[rest].clone()),
            )
            batches.append((tokens, batch))
        return Step(batches, decodes)

    def _shared(self, lengths: Tensor) -> Shared | None:
        return Shared(self._shared_rows[: len(lengths)], lengths) if self._shares else None


def _upload(values: list[int], buffer: Tensor) -> Tensor:
    return buffer[: len(values)].copy_(torch.tensor(values, dtype=torch.int32), non_blocking=True)
