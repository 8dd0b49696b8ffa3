"""One layer's attention over a protected cache, on any set of kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from keyturn_kernels.interface import Batch, Cache, Kernels, Partial


@dataclass(frozen=True)
class Attention:
    """Write all of a step's batches before attending: one may hit blocks that another fills."""

    kernels: Kernels
    cache: Cache
    scale: float
    window: int | None = None

    def write(self, batch: Batch, first: Tensor, second: Tensor) -> None:
        self.kernels.write(self.cache, batch, first, second)

    def decode(self, batch: Batch, queries: Tensor) -> Tensor:
        """One new token a sequence."""
        return self._cached(_decoding(batch), queries).output

    def decode_latent(
        self, batch: Batch, queries: Tensor, key_up: Tensor, value_up: Tensor
    ) -> Tensor:
        """`key_up` and `value_up`, `[heads, latent size, head size]`, expand latents into heads."""
        return self._absorbed(_decoding(batch), queries, key_up, value_up).output

    def prefill(self, batch: Batch, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The chunk's own rows are at hand as activations, so only older ones are unsealed."""
        earlier = self._cached(batch, queries) if _reads_context(batch) else None
        return self._new(batch, queries, keys, values, earlier)

    def prefill_latent(
        self,
        batch: Batch,
        queries: Tensor,
        latents: Tensor,
        positional: Tensor,
        key_up: Tensor,
        value_up: Tensor,
    ) -> Tensor:
        """The chunk's own rows are expanded, which takes a third of the arithmetic."""
        earlier = None
        if _reads_context(batch):
            earlier = self._absorbed(batch, queries, key_up, value_up)
        keys, values = ((latents[:, 0] @ up).transpose(0, 1) for up in (key_up, value_up))
        keys = torch.cat([keys, positional.expand(-1, len(key_up), -1)], -1)
        return self._new(batch, queries, keys, values, earlier)

    def _absorbed(self, batch: Batch, queries: Tensor, key_up: Tensor, value_up: Tensor) -> Partial:
        """Expanding cached rows would make a plain copy, so queries and outputs are projected."""
        content, position = queries.tensor_split([key_up.shape[-1]], -1)
        absorbed = torch.cat([torch.einsum("thd,hld->thl", content, key_up), position], -1)
        output, log_sum = self._cached(batch, absorbed)
        return Partial(torch.einsum("thl,hld->thd", output, value_up), log_sum)

    def _cached(self, batch: Batch, queries: Tensor) -> Partial:
        return self.kernels.attend_cached(self.cache, batch, queries, self.scale, self.window)

    def _new(
        self, batch: Batch, queries: Tensor, keys: Tensor, values: Tensor, earlier: Partial | None
    ) -> Tensor:
        return self.kernels.attend_new(
            batch, queries, keys, values, self.scale, self.window, earlier
        )


def _decoding(batch: Batch) -> Batch:
    if not batch.decoding:
        raise ValueError("a batch with longer chunks than one token is a prefill")
    return batch


def _reads_context(batch: Batch) -> bool:
    if batch.decoding:
        raise ValueError("a batch of single tokens is a decode")
    return batch.has_context
