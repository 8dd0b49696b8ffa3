"""What the keyring asks of vLLM's engine core."""

import re
from collections.abc import Set
from dataclasses import dataclass
from typing import Any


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
