"""What every set of kernels takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from keyturn_kernels.keys import KeyTable
from keyturn_kernels.layout import Layout

NO_KEY = -1


@dataclass(frozen=True)
class Cache:
    """One layer's pages, `[blocks, kv_heads, layout.page_bytes]` of uint8, and what opens them."""

    pages: Tensor
    layout: Layout
    keys: KeyTable
    layer: int

    def __post_init__(self) -> None:
        pages, size = self.pages, self.layout.page_bytes
        if (pages.dtype, pages.shape[2:]) != (torch.uint8, (size,)) or not pages.is_contiguous():
            raise ValueError(f"the pages must be contiguous uint8, and {size} bytes each")
        if self.keys.signs.shape[-1] != self.layout.width:
            raise ValueError("the key table was made for rows of another width")


class Shared(NamedTuple):
    """Each sequence's first `lengths` tokens lie under a second key."""

    key_rows: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class Batch:
    """One step's sequences. Tensors are on the cache's device, and int32 but for the slots.

    A sequence under `NO_KEY` is padding: nothing is written or read for it, and it gets zeros.
    """

    starts: Tensor  # [sequences + 1]: where its new tokens begin among the batch's
    lengths: Tensor  # [sequences]: cached and new tokens together
    blocks: Tensor  # [sequences, most blocks]
    key_rows: Tensor  # [sequences]
    slots: Tensor  # [tokens]: block * block_size + offset; a negative one is not written
    longest_chunk: int  # no sequence has more new tokens
    has_context: bool = True  # False promises that all tokens are new
    shared: Shared | None = None

    @classmethod
    def of(
        cls,
        chunks: Sequence[range],
        blocks: Tensor,
        key_rows: Sequence[int],
        block_size: int,
        shared: Shared | None = None,
    ) -> Self:
        """From the positions of each sequence's new tokens, for callers with no scheduler."""
        counts = [len(chunk) for chunk in chunks]
        positions = blocks.new_tensor([position for chunk in chunks for position in chunk])
        owners = torch.repeat_interleave(blocks.new_tensor(counts))
        return cls(
            starts=blocks.new_tensor([0, *accumulate(counts)]),
            lengths=blocks.new_tensor([chunk.stop for chunk in chunks]),
            blocks=blocks,
            key_rows=blocks.new_tensor(key_rows),
            slots=blocks[owners, positions // block_size].long() * block_size
            + positions % block_size,
            longest_chunk=max(counts),
            has_context=any(chunk.start for chunk in chunks),
            shared=shared,
        )

    @property
    def decoding(self) -> bool:
        """Then token i is sequence i's, and it reads its own row back from the cache."""
        return self.longest_chunk == 1


class Partial(NamedTuple):
    """Attention over some of the rows. Over none, it is zeros and minus infinity."""

    output: Tensor  # [tokens, heads, value size]
    log_sum: Tensor  # [tokens, heads] in float32: of the exponentials of the scores


class Kernels(Protocol):
    """Activations are `[tokens, heads, size]`, with the last axis contiguous. A query sees the
    last `window` rows up to its own."""

    def write(self, cache: Cache, batch: Batch, first: Tensor, second: Tensor) -> None:
        """Rotate, round, seal and store the two parts of the new tokens' rows."""

    def attend_cached(
        self, cache: Cache, batch: Batch, queries: Tensor, scale: float, window: int | None
    ) -> Partial:
        """Over all rows if decoding, and otherwise over those before the new tokens."""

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
        """Causally over the new tokens' own activations, joined with attention over the rest."""
