"""An adapter as it arrives, from its tenant or from the disk, checked a tensor at a time."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from keyturn.engine.adapters.base import Base, refusal
from keyturn.engine.adapters.config import Config
from keyturn.engine.adapters.tensors import Factor, factors
from keyturn.errors import explain
from keyturn.protocol.adapters import LENGTH_BYTES, MAX_JSON_BYTES, Manifest


@dataclass(frozen=True)
class Head:
    """All that comes before the tensors' data."""

    raw: bytes
    name: str
    key_check: str
    factors: list[Factor]
    rank: int
    weights: int

    @property
    def size(self) -> int:
        """Of the whole."""
        return len(self.raw) + sum(factor.size for factor in self.factors)


class Reading:
    def __init__(self, pieces: AsyncIterator[bytes], base: Base) -> None:
        self._pieces, self._base, self._buffer = pieces, base, bytearray()

    async def head(self) -> Head:
        manifest = await self._framed("adapter_config.json is too large")
        header = await self._framed("its weights are not a safetensors file")
        return await asyncio.to_thread(_checked, manifest, header, self._base)

    async def tensors(self, head: Head) -> AsyncIterator[tuple[Factor, bytes, NDArray[np.float32]]]:
        """Each with its bytes as they came, and its values."""
        for factor in head.factors:
            data = await self._take(factor.size)
            yield factor, data, await asyncio.to_thread(factor.values, data, self._base.dtype)
        if await self._has(1):
            raise refusal("its file is damaged: more follows the last tensor")

    async def _framed(self, or_else: str) -> bytes:
        prefix = await self._take(LENGTH_BYTES)
        if (length := int.from_bytes(prefix, "little")) > MAX_JSON_BYTES:
            raise refusal(or_else)
        return prefix + await self._take(length)

    async def _take(self, count: int) -> bytes:
        if not await self._has(count):
            raise refusal("its file is cut short")
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    async def _has(self, count: int) -> bool:
        while len(self._buffer) < count and (piece := await anext(self._pieces, None)) is not None:
            self._buffer += piece
        return len(self._buffer) >= count


def _checked(framed_manifest: bytes, framed_header: bytes, base: Base) -> Head:
    try:
        manifest = Manifest.model_validate_json(framed_manifest[LENGTH_BYTES:])
    except ValidationError as error:
        raise refusal(explain(error)) from None
    config = Config.checked(manifest.config, base, manifest.any_base)
    found = factors(framed_header[LENGTH_BYTES:], config, base)
    weights = sum(prod(factor.shape) for factor in found)
    if (needed := base.ram_bytes(weights)) > base.limits.ram_mib << 20:
        raise refusal(
            f"it needs {needed:,} bytes of RAM, and all adapters have {base.limits.ram_mib:,} MiB"
        )
    rank = max(config.rank(factor.module) for factor in found)
    raw = framed_manifest + framed_header
    return Head(raw, manifest.name, manifest.key_check, found, rank, weights)
