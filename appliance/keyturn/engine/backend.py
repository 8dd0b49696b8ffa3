"""The attention backend: every row of the cache is stored under its tenant's rotation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from keyturn.engine.key_table import KeyTable
from keyturn_kernels import reference


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["Attention"]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


@dataclass(frozen=True)
class Step:
    """What all layers share in one forward pass."""

    sequences: list[reference.Sequence]
    slots: Tensor  # for each token, its place in the cache
    requests: Tensor  # for each token, its row of the key table


class StepBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        count = len(batch.req_idx)
        starts = batch.query_start_loc_cpu[: count + 1]
        bounds = starts.tolist()
        sequences = [
            reference.Sequence(slice(bounds[i], bounds[i + 1]), length, batch.block_table_tensor[i])
            for i, length in enumerate(batch.seq_lens[:count].tolist())
        ]
        requests = torch.tensor(batch.req_idx, dtype=torch.long).repeat_interleave(starts.diff())
        return Step(sequences, batch.slot_mapping[: bounds[-1]], requests.to(self.device))


class Attention(AttentionImpl):
    # Set by the model runner once the model is loaded.
    key_table: KeyTable
    layer_index: int

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
    ) -> None:
        if alibi_slopes or logits_soft_cap or kv_sharing_target_layer_name:
            raise NotImplementedError("ALiBi, soft caps and shared cache layers are not served")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if (step := attn_metadata) is None:
            return output.zero_()
        real = slice(len(step.slots))
        signs = self.key_table.signs[self.layer_index, step.requests]
        # All writes come first: a request can hit blocks that another fills in this same step.
        reference.write(kv_cache, key[real], value[real], step.slots, signs)
        output[real] = reference.attend(
            kv_cache, query[real], step.sequences, signs, self.scale, self.window
        )
        return output
