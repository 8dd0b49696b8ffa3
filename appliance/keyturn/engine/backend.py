"""The attention backend: the only code that touches the cache, on CUDA and on the CPU alike."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.kv_cache_interface import KVCacheLayout

from keyturn.engine.request_keys import RequestKeys
from keyturn.engine.step import Step, StepBuilder
from keyturn_kernels.attention import Attention
from keyturn_kernels.interface import Batch, Cache, Kernels
from keyturn_kernels.layout import Layout


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "KEYTURN"

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)  # a layer's pages are contiguous


class Layer(AttentionImpl):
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
        **latent: Any,
    ) -> None:
        if alibi_slopes or logits_soft_cap or kv_sharing_target_layer_name:
            raise NotImplementedError("ALiBi, soft caps and shared cache layers are not served")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype
        config, sizes = get_current_vllm_config(), (head_size, head_size)
        if latent:
            sizes = latent["kv_lora_rank"], latent["qk_rope_head_dim"]
        asked = config.additional_config  # not `kv_cache_dtype`, which a checkpoint can override
        self.layout = Layout(
            sizes,
            torch.float8_e4m3fn if asked["cache_dtype"] == "fp8" else config.model_config.dtype,
            asked["cache_mode"],
            bool(latent),
            config.cache_config.block_size,
        )

    def attach(self, layer: Any, index: int, keys: RequestKeys, kernels: Kernels) -> None:
        """The model runner calls this once the model is loaded."""
        self.index, self.keys, self.kernels = index, keys, kernels

    def cache(self, kv_cache: Tensor) -> Cache:
        pages = kv_cache.view(torch.uint8).view(-1, self.num_kv_heads, self.layout.page_bytes)
        return Cache(pages, self.layout, self.keys.table, self.index)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        **quantised_output: None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        attention = Attention(self.kernels, self.cache(kv_cache), self.scale, self.window)
        first, second = (x.view(len(x), self.num_kv_heads, -1) for x in (key, value))
        for tokens, batch in attn_metadata.batches:
            attention.write(batch, first[tokens], second[tokens])
        for tokens, batch in attn_metadata.batches:
            inputs = query[tokens], first[tokens], second[tokens]
            result = self._attend(layer, attention, batch, *inputs)
            output[tokens].view(result.shape).copy_(result)
        return output

    def _attend(
        self, layer: Any, attention: Attention, batch: Batch, queries: Tensor, *rows: Tensor
    ) -> Tensor:
        if batch.decoding:
            return attention.decode(batch, queries)
        return attention.prefill(batch, queries, *rows)


class LatentBackend(Backend):
    """vLLM wants a backend of its own for latent attention (MLA)."""

    @staticmethod
    def get_name() -> str:
        return "KEYTURN_LATENT"

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return LatentLayer

    @classmethod
    def is_mla(cls) -> bool:
        return True


class LatentLayer(Layer):
    def attach(self, layer: Any, index: int, keys: RequestKeys, kernels: Kernels) -> None:
        super().attach(layer, index, keys, kernels)
        # vLLM's own gathers the cache into a plain workspace, and writes in an operation apart.
        layer.forward_impl = partial(self.forward, layer)

    def do_kv_cache_update(self, *arguments: Any) -> None:
        """`forward` writes."""

    def _attend(
        self, layer: Any, attention: Attention, batch: Batch, queries: Tensor, *rows: Tensor
    ) -> Tensor:
        latents, positional = rows
        ups = layer.W_UK_T.transpose(1, 2), layer.W_UV
        if batch.decoding:
            return attention.decode_latent(batch, queries, *ups)
        return attention.prefill_latent(batch, queries, latents, positional, *ups)


def protected_layers(config: Any) -> dict[str, Any]:
    """The allow-list of architectures is a promise. This checks the model that was really built."""
    built = config.compilation_config.static_forward_context
    layers = {name: x for name, x in built.items() if isinstance(x, AttentionLayerBase)}
    for name, layer in layers.items():
        if not isinstance(getattr(layer, "impl", None), Layer):
            raise RuntimeError(f"layer {name} would bypass the protected cache")
    return layers


class NoPrefill(MLAPrefillBackend):
    """vLLM's latent layer builds one of these, which `LatentLayer` never lets it call."""

    supported_dtypes: ClassVar = Backend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def run_prefill_new_tokens(self, *arguments: Any, **options: Any) -> Tensor:
        raise RuntimeError("vLLM's own prefill would bypass the protected cache")

    run_prefill_context_chunk = run_prefill_new_tokens
