"""What the server asks of vLLM's engine core."""

import asyncio
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from keyturn.errors import KeyturnError

EXPIRY_SECONDS = 60


@dataclass(frozen=True)
class CoreClient:
    engine: Any  # vLLM's AsyncLLM

    async def load_key(self, handle: str, key: bytes) -> None:
        await self.engine.collective_rpc("load_key", args=(handle, key))

    async def abort(self, request_ids: Set[str]) -> None:
        # vLLM knows a request by its id between a prefix and, in a list of prompts, a number.
        known = self.engine.output_processor.external_req_ids
        names = [name for name in known if not request_ids.isdisjoint(re.split("[-_]", name))]
        await self.engine.abort(names)

    async def drop_key(self, handle: str) -> None:
        await self.engine.collective_rpc("drop_key", args=(handle,))

    async def adaptable_modules(self) -> dict[str, tuple[int, int]]:
        (modules,) = await self.engine.collective_rpc("adaptable_modules")
        return {name: (outputs, inputs) for name, (outputs, inputs) in modules.items()}

    async def load_adapter(self, number: int, pieces: Sequence[object]) -> None:
        await self.engine.collective_rpc("load_adapter", args=(number, pieces))

    async def drop_adapter(self, number: int) -> None:
        await self.engine.collective_rpc("drop_adapter", args=(number,))

    async def open_sharing(self, catalogue: Sequence[Sequence[int]]) -> None:
        (refusal,) = await self.engine.collective_rpc("open_sharing", args=(catalogue,))
        if refusal:
            raise KeyturnError(refusal)

    async def set_pooling(self, pooling: bool) -> None:
        await self.engine.collective_rpc("set_pooling", args=(pooling,))

    async def keep_expiring(self) -> None:
        """Each request does this too. An idle engine takes no step, and so has to be asked."""
        while not self.engine.errored:
            await self.engine.collective_rpc("expire")
            await asyncio.sleep(EXPIRY_SECONDS)
