"""The kernels for a GPU, in Triton. They never wait for the host, so CUDA graphs can hold them."""

from torch import Tensor

from keyturn_kernels.gpu import cached, new, tiling, write
from keyturn_kernels.interface import Batch, Cache, Partial


class Gpu:
    def write(self, cache: Cache, batch: Batch, first: Tensor, second: Tensor) -> None:
        write.write(cache, batch, first, second)

    def attend_cached(
        self, cache: Cache, batch: Batch, queries: Tensor, scale: float, window: int | None
    ) -> Partial:
        tiles = tiling.for_context(cache.layout)
        if batch.decoding:
            tiles = tiling.for_decode(cache.layout, queries.shape[1] // cache.pages.shape[1])
        return cached.attend_cached(cache, batch, queries, scale, window, tiles)

    def attend_new(
        self,
        batch: Batch,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        earlier: Partial | None,
    ) -> Tensor:
        tiles = tiling.for_new_tokens(values.shape[-1])
        return new.attend_new(batch, queries, keys, values, scale, window, earlier, tiles)
