"""The engine under audit: it takes one tenant's prompts, and shows its first layer's raw rows."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.forward_context import get_forward_context

from keyturn.engine.launch import BLOCK_SIZE
from keyturn.engine.local import LocalEngine
from keyturn.errors import KeyturnError
from keyturn.settings import EngineSettings
from keyturn_kernels.keys import KEY_BYTES
from keyturn_kernels.layout import NONCE_BYTES, Layout
from keyturn_kernels.reference import rows_and_nonces

CACHE_TYPES: dict[str, Literal["auto", "fp8"]] = {"bfloat16": "auto", "fp8": "fp8"}
TENANT = "audited"
TOKENS_AT_ONCE = 8192


def _settings(model: Path, tokens: int, dtype: str) -> EngineSettings:
    """For prompts of that length, or the longest that the model takes."""
    config = ModelConfig(str(model), dtype="bfloat16", model_impl="vllm")
    context = min(tokens + 1, config.max_model_len)  # the answer is one token
    rows = config.get_total_num_hidden_layers() * config.get_total_num_kv_heads()
    row_bytes = 2 * config.get_head_size() * torch.bfloat16.itemsize + NONCE_BYTES
    return EngineSettings(
        dtype="bfloat16",
        cache_dtype=CACHE_TYPES[dtype],
        max_context=context,
        max_batch_tokens=context,
        max_sequences=1,
        cache_mib=(2 * (context + 2 * BLOCK_SIZE) * rows * row_bytes >> 20) + 1,
    )


class _Reached(Exception):
    """Ends a forward pass at the first attention layer."""


class Subject(LocalEngine):
    def __init__(self, model: Path, tokens: int, mode: str, dtype: str) -> None:
        super().__init__(model, _settings(model, tokens, dtype), mode)
        self.prompt_length: int = self.runner.model_config.max_model_len - 1
        self.worker.load_key(TENANT, secrets.token_bytes(KEY_BYTES))
        self.layout: Layout = self._first.impl.layout

    def dumps(self, *prompts: Sequence[int]) -> list[Tensor]:
        """The same slots after each prompt in turn, as `[tokens, kv_heads, row_bytes]`."""
        rows, _ = rows_and_nonces(self._first.impl.cache(self._first.kv_cache))
        dumps, places = [], set()
        for prompt in prompts:
            self._recycle_blocks()
            slots = self._serve(prompt)
            places.add(tuple(slots.tolist()))
            dumps.append(rows[slots // BLOCK_SIZE, slots % BLOCK_SIZE])
        if len(places) != 1:
            raise KeyturnError("the engine did not reuse its blocks, so the audit cannot go on")
        return dumps

    @torch.inference_mode()
    def public_rows(self) -> Tensor:
        """Each token's plain row at position 0, `[vocabulary, kv_heads, width]`.

        The model's own layers compute these from the weights, whatever its architecture, and are
        stopped before they reach a key or the cache.
        """
        rows = []

        def intercept(*parts: Tensor) -> None:
            parts = tuple(x.reshape(len(x), self._first.impl.num_kv_heads, -1) for x in parts)
            rows.append(torch.cat(parts, -1).float())
            raise _Reached

        vocabulary = torch.arange(self.runner.model_config.get_vocab_size())
        with _watching(self._first, intercept):
            for tokens in torch.split(vocabulary, TOKENS_AT_ONCE):
                with suppress(_Reached):
                    self.runner.model(tokens, torch.zeros_like(tokens))
        return torch.cat(rows)

    @property
    def _first(self) -> Any:
        return next(iter(self.runner.layers.values()))

    def _recycle_blocks(self) -> None:
        """Take every block and free it again, as other tenants' traffic would over time."""
        pool = self.scheduler.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(sorted(blocks, key=lambda block: block.block_id))

    def _serve(self, prompt: Sequence[int]) -> Tensor:
        """Returns the slots that the engine gave the prompt's tokens."""
        slots: list[Tensor] = []

        def note_slots(*parts: Tensor) -> None:
            step = get_forward_context().attn_metadata[self._first.layer_name]
            slots.extend(batch.slots.clone() for _, batch in step.batches)

        with _watching(self._first, note_slots):
            self.generate((TENANT, prompt), max_tokens=1, temperature=0, detokenize=False)
        return torch.cat(slots)


@contextmanager
def _watching(layer: Any, watch: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
    """Shows the two parts of the rows that a layer is given. Models call it past torch's hooks."""
    forward = layer.forward

    def watched(queries: Tensor, first: Tensor, second: Tensor, **options: Any) -> Any:
        watch(first, second)
        return forward(queries, first, second, **options)

    layer.forward = watched
    try:
        yield
    finally:
        del layer.forward
