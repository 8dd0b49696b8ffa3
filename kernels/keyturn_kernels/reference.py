"""The kernels in plain torch: the definition against which the fast ones are tested."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from keyturn_kernels import chacha
from keyturn_kernels.interface import NO_KEY, Batch, Cache, Partial
from keyturn_kernels.layout import CHACHA_BYTES, NONCE_STEP
from keyturn_kernels.rotation import rotate, unrotate


class Reference:
    def write(self, cache: Cache, batch: Batch, first: Tensor, second: Tensor) -> None:
        layout = cache.layout
        stored, stored_nonces = rows_and_nonces(cache)
        for sequence in _sequences(batch):
            for key_row, positions in sequence.by_key(sequence.cached, sequence.length):
                tokens = positions - sequence.cached + sequence.tokens.start
                tokens = tokens[batch.slots[tokens] >= 0]
                parts = [first[tokens].float(), second[tokens].float()]
                if layout.rotated:
                    parts = list(map(rotate, parts, _signs(cache, key_row)))
                rows = torch.cat(parts, -1).clamp(-layout.largest, layout.largest)
                rows = rows.to(layout.dtype).view(torch.uint8)
                slots = batch.slots[tokens]
                place = slots // layout.block_size, slots % layout.block_size
                if layout.sealed:
                    count = rows.shape[:2].numel()
                    nonces = torch.arange(count, device=rows.device) * NONCE_STEP
                    nonces += cache.keys.counter
                    cache.keys.counter += count * NONCE_STEP
                    stored_nonces[place] = nonces = nonces.view(rows.shape[:2])
                    rows = self._xor_keystream(cache, key_row, nonces, rows)
                stored[place] = rows

    def attend_cached(
        self, cache: Cache, batch: Batch, queries: Tensor, scale: float, window: int | None
    ) -> Partial:
        result = _nothing(queries, cache.layout.value_size)
        for sequence in _sequences(batch):
            start = max(0, sequence.cached - window + 1) if window else 0
            end = sequence.length if batch.decoding else sequence.cached
            if start < end:
                own = sequence.tokens
                result.output[own], result.log_sum[own] = self._attend_rows(
                    cache, sequence, start, end, queries[own], scale, window
                )
        return result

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
        result = _nothing(queries, values.shape[-1]).output
        for sequence in _sequences(batch):
            own = sequence.tokens
            part = self._softmax(queries[own], keys[own], values[own], scale, 0, window)
            if earlier is not None:
                part = joined(part, Partial(earlier.output[own], earlier.log_sum[own]))
            result[own] = part.output
        return result

    def read(self, cache: Cache, blocks: Tensor, key_row: int, positions: Tensor) -> Tensor:
        """A sequence's plain rows, `[positions, kv_heads, width]` in float32."""
        layout = cache.layout
        stored, nonces = rows_and_nonces(cache)
        place = blocks[positions // layout.block_size], positions % layout.block_size
        rows = stored[place].contiguous()
        if layout.sealed:
            rows = self._xor_keystream(cache, key_row, nonces[place], rows)
        rows = rows.view(layout.dtype).float()
        if layout.rotated:
            parts = rows.tensor_split(layout.sizes[:1], -1)
            rows = torch.cat(list(map(unrotate, parts, _signs(cache, key_row))), -1)
        return rows

    def _attend_rows(
        self,
        cache: Cache,
        sequence: "Member",
        start: int,
        end: int,
        queries: Tensor,
        scale: float,
        window: int | None,
    ) -> Partial:
        """Over one sequence's cached rows from `start` to `end`."""
        layout = cache.layout
        # Other rows may be anyone's, and open as NaN. They are left out, never masked.
        rows = torch.cat(
            [self.read(cache, sequence.blocks, *run) for run in sequence.by_key(start, end)]
        )
        keys = rows[..., : layout.key_size]
        values = rows.narrow(-1, layout.value_start, layout.value_size)
        return self._softmax(queries, keys, values, scale, sequence.cached - start, window)

    def _xor_keystream(self, cache: Cache, key_row: int, nonces: Tensor, rows: Tensor) -> Tensor:
        layout = cache.layout
        first, second = (size * layout.dtype.itemsize for size in layout.sizes)
        start = layout.second_counter * CHACHA_BYTES
        blocks = -(-(start + second) // CHACHA_BYTES)
        key = cache.keys.words[key_row]
        stream = chacha.keystream(key, cache.layer, nonces, blocks, layout.rounds)
        return rows ^ torch.cat([stream[..., :first], stream[..., start : start + second]], -1)

    def _softmax(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        offset: int,
        window: int | None,
    ) -> Partial:
        """The first query stands `offset` positions after the first key."""
        group = queries.shape[1] // keys.shape[1]
        keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->qhk", queries.float(), keys) * scale
        seen = visible(queries, keys, offset, window)[:, None]
        scores = scores.where(seen, -torch.inf)
        weights = scores.softmax(-1).where(seen, 0)
        return Partial(torch.einsum("qhk,khd->qhd", weights, values), scores.logsumexp(-1))


def joined(one: Partial, other: Partial) -> Partial:
    """Attention over the rows of both. A query may have seen none in either."""
    share = (other.log_sum - one.log_sum).sigmoid().where(other.log_sum != -torch.inf, 0)
    output = one.output.float().lerp(other.output.float(), share[..., None])
    return Partial(output, one.log_sum.logaddexp(other.log_sum))


def visible(queries: Tensor, keys: Tensor, offset: int, window: int | None) -> Tensor:
    seen = queries.new_ones(len(queries), len(keys), dtype=torch.bool).tril(offset)
    return seen.triu(offset - window + 1) if window else seen


def rows_and_nonces(cache: Cache) -> tuple[Tensor, Tensor]:
    """Views `[blocks, block_size, kv_heads, row_bytes]` and `[blocks, block_size, kv_heads]`."""
    layout = cache.layout
    rows, nonces = cache.pages.tensor_split([layout.block_size * layout.row_bytes], -1)
    rows = rows.view(*rows.shape[:2], layout.block_size, layout.row_bytes)
    return rows.transpose(1, 2), nonces.view(torch.int64).transpose(1, 2)


class Member(NamedTuple):
    """One sequence of a batch."""

    tokens: slice
    cached: int
    length: int
    blocks: Tensor
    key_row: int
    shared_key_row: int
    shared_length: int

    def by_key(self, start: int, end: int) -> Iterator[tuple[int, Tensor]]:
        """The positions from start to end, in runs that lie under one key."""
        for key_row, low, high in (
            (self.shared_key_row, start, min(end, self.shared_length)),
            (self.key_row, max(start, self.shared_length), end),
        ):
            if low < high:
                yield key_row, torch.arange(low, high, device=self.blocks.device)


def _sequences(batch: Batch) -> Iterator[Member]:
    starts, lengths = batch.starts.tolist(), batch.lengths.tolist()
    for i, key_row in enumerate(batch.key_rows.tolist()):
        if key_row != NO_KEY and (new := starts[i + 1] - starts[i]):
            shared = [int(x[i]) for x in batch.shared] if batch.shared else [NO_KEY, 0]
            tokens = slice(starts[i], starts[i + 1])
            yield Member(tokens, lengths[i] - new, lengths[i], batch.blocks[i], key_row, *shared)


def _signs(cache: Cache, key_row: int) -> tuple[Tensor, ...]:
    return cache.keys.signs[cache.layer, key_row].tensor_split(cache.layout.sizes[:1], -1)


def _nothing(queries: Tensor, size: int) -> Partial:
    shape = queries.shape[:2]
    log_sum = queries.new_full(shape, -torch.inf, dtype=torch.float32)
    return Partial(queries.new_zeros(*shape, size), log_sum)
