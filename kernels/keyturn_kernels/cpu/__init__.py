"""The kernels for a CPU: numba for the cache, and torch's attention for prefill."""

import ctypes
from functools import reduce

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from keyturn_kernels.cpu import context, decode, rows
from keyturn_kernels.cpu.rotation import rotate
from keyturn_kernels.interface import Batch, Cache, Partial
from keyturn_kernels.keys import KeyTable
from keyturn_kernels.layout import Layout
from keyturn_kernels.reference import Member, Reference, joined, visible


class Cpu(Reference):
    def __init__(self) -> None:
        # numba joins torch's OpenMP threads. As it starts, it changes their number and lets them
        # nest, which slows torch's attention fifteen-fold. Both are put back.
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)
        ctypes.CDLL(None).omp_set_max_active_levels(1)

        # An engine's warm-up has no context to gather, and no request should wait for the compiler.
        layout = Layout((4, 4), torch.float32)
        pages = torch.empty(0, 1, layout.page_bytes, dtype=torch.uint8)
        empty = Cache(pages, layout, KeyTable(1, 1, layout.width, "cpu"), 0)
        _gathered(empty, torch.empty(0, dtype=torch.int32), key_row=0, start=0, count=0)

    def write(self, cache: Cache, batch: Batch, first: Tensor, second: Tensor) -> None:
        rows.write(
            rows.pool_of(cache),
            rows.format_of(cache.layout),
            rows.step_of(batch),
            batch.slots.numpy(),
            cache.keys.counter.numpy(),
            torch.cat([first, second], -1).float().contiguous().numpy(),
        )

    def attend_cached(
        self, cache: Cache, batch: Batch, queries: Tensor, scale: float, window: int | None
    ) -> Partial:
        if not batch.decoding:
            return super().attend_cached(cache, batch, queries, scale, window)
        pool, form, step = rows.pool_of(cache), rows.format_of(cache.layout), rows.step_of(batch)
        tokens, heads, size = queries.shape
        kv_heads, group = pool.pages.shape[1], heads // pool.pages.shape[1]
        scaled = np.multiply(queries.float().numpy(), scale, dtype=np.float32, order="C")
        scaled = scaled.reshape(tokens, kv_heads, group, size)

        tasks = decode.plan(step, kv_heads, window or 0)
        outputs = np.zeros((len(tasks), group, form.value_size), np.float32)
        log_sums = np.empty((len(tasks), group), np.float32)
        threads = numba.get_num_threads()
        decode.run(tasks, pool, form, step.blocks, scaled, outputs, log_sums, threads)

        output = np.zeros((tokens, kv_heads, group, form.value_size), np.float32)
        log_sum = np.full((tokens, kv_heads, group), -np.inf, np.float32)
        decode.merge(tasks, outputs, log_sums, output, log_sum)
        return Partial(
            torch.from_numpy(output.reshape(tokens, heads, -1)).to(queries.dtype),
            torch.from_numpy(log_sum.reshape(tokens, heads)),
        )

    def _attend_rows(
        self,
        cache: Cache,
        sequence: Member,
        start: int,
        end: int,
        queries: Tensor,
        scale: float,
        window: int | None,
    ) -> Partial:
        """Rows stay rotated. Queries, which are fewer, go into each key's space and back."""
        layout, parts = cache.layout, []
        if not layout.rotated:  # then no key sets rows apart
            sequence = sequence._replace(shared_length=0)
        for key_row, positions in sequence.by_key(start, end):
            first = int(positions[0])
            stored = _gathered(cache, sequence.blocks, key_row, first, len(positions))
            keys = stored[..., : layout.key_size]
            values = stored[..., layout.value_start :]  # if latent, too wide, which spares a copy
            turned = _turned(cache, key_row, queries, back=False).to(queries.dtype)
            output, log_sum = self._softmax(
                turned, keys, values, scale, sequence.cached - first, window
            )
            output = output[..., : layout.value_size]
            parts.append(Partial(_turned(cache, key_row, output, back=True), log_sum))
        return reduce(joined, parts)

    def _softmax(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        offset: int,
        window: int | None,
    ) -> Partial:
        seen = mask = None
        if window and offset + len(queries) > window:
            seen = visible(queries, keys, offset, window)
        # Unless causal, a group's heads pose as more queries, so that each row is read once.
        is_causal = offset == 0 and seen is None
        fold = 1 if is_causal else queries.shape[1] // keys.shape[1]
        folded = _regrouped(queries, fold)
        if seen is not None:
            mask = queries.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
            mask = mask.repeat_interleave(fold, 0)
        # The only fused attention that also gives the log-sum wants one size for all three.
        size = max(keys.shape[-1], values.shape[-1])
        inputs = [
            (pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x).to(queries.dtype)[None]
            for x in (folded, keys.transpose(0, 1), values.transpose(0, 1))
        ]
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, is_causal=is_causal, attn_mask=mask, scale=scale
        )
        output, log_sum = (_regrouped(x[0], fold) for x in results)
        if seen is not None:
            log_sum = log_sum.where(seen.any(-1, keepdim=True), -torch.inf)
        return Partial(output[..., : values.shape[-1]], log_sum)


def _regrouped(x: Tensor, fold: int) -> Tensor:
    """`[a, b * fold, ...]` as `[b, a * fold, ...]`."""
    return torch.unflatten(x, 1, (-1, fold)).transpose(0, 1).flatten(1, 2)


def _gathered(cache: Cache, blocks: Tensor, key_row: int, start: int, count: int) -> Tensor:
    """`[count, kv_heads, width]` in the cache's type."""
    pool, form = rows.pool_of(cache), rows.format_of(cache.layout)
    words = torch.empty(pool.pages.shape[1], count, form.row_words, dtype=torch.uint32)
    context.gather(pool, form, blocks.contiguous().numpy(), key_row, start, words.numpy())
    return words.view(cache.layout.dtype).transpose(0, 1)


def _turned(cache: Cache, key_row: int, vectors: Tensor, back: bool) -> Tensor:
    """Queries into the key's space, or outputs, which may be overwritten, back out of it."""
    layout = cache.layout
    if not layout.rotated:
        return vectors
    turned = np.array(vectors.float().numpy(), order="C", copy=None if back else True)
    signs, start = cache.keys.signs.numpy()[cache.layer, key_row], back * layout.value_start
    rotate(turned.reshape(-1, turned.shape[-1]), signs, start, layout.sizes[0], back)
    return torch.from_numpy(turned)
