"""The kernels for a CPU: numba for writing and decoding, torch's flash attention for prefill."""

import ctypes

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from keyturn_kernels.cpu import decode, rows
from keyturn_kernels.interface import Batch, Cache, Partial
from keyturn_kernels.reference import Reference, visible


class Cpu(Reference):
    def __init__(self) -> None:
        # numba joins torch's OpenMP threads. As it starts, it changes their number and lets them
        # nest, which slows torch's attention fifteen-fold. Both are put back.
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)
        ctypes.CDLL(None).omp_set_max_active_levels(1)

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

    def _xor_keystream(self, cache: Cache, key_row: int, nonces: Tensor, stored: Tensor) -> Tensor:
        pool, form = rows.pool_of(cache), rows.format_of(cache.layout)
        words = stored.numpy().view(np.uint32).reshape(-1, form.row_words)
        key = pool.keys[key_row]
        words = rows.xor_keystream(words, nonces.numpy().ravel(), key, pool.layer, form)
        return torch.from_numpy(words.view(np.uint8)).view(stored.shape)

    def _softmax(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        offset: int,
        window: int | None,
    ) -> Partial:
        # The only fused attention that also gives the log-sum wants one size for all three.
        size = max(keys.shape[-1], values.shape[-1])
        inputs = [
            pad(x.to(queries.dtype), (0, size - x.shape[-1])).transpose(0, 1)[None]
            for x in (queries, keys, values)
        ]
        seen = mask = None
        if window and offset + len(queries) > window:
            seen = visible(queries, keys, offset, window)
            mask = queries.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, is_causal=offset == 0 and mask is None, attn_mask=mask, scale=scale
        )
        if seen is not None:
            log_sum = log_sum.where(seen.any(-1), -torch.inf)
        return Partial(output[0, ..., : values.shape[-1]].transpose(0, 1), log_sum[0].T)
