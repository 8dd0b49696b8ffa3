"""One generation of a tenant's key in the worker, and the requests that run under it."""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from keyturn.errors import stale_record


class Core(Protocol):
    """The scheduler and its worker. They obey in the order in which they are told."""

    async def load_key(self, handle: str, key: bytes) -> None: ...

    async def abort(self, request_ids: Set[str]) -> None: ...

    async def drop_key(self, handle: str) -> None: ...


@dataclass(slots=True)
class WorkingKey:
    core: Core
    handle: str
    _withdrawn: bool = False
    _requests: dict[asyncio.Future[Any], str] = field(default_factory=dict)

    @classmethod
    async def load(cls, core: Core, cache_key: bytes) -> Self:
        # The salt is forgotten at once, so no other engine or generation has this key.
        key = HKDF(SHA256(), 32, secrets.token_bytes(), b"keyturn cache v1").derive(cache_key)
        # The handle follows the key, so that blocks under one key never hit under another.
        handle = hmac.digest(key, b"keyturn handle v1", "sha256")[:16].hex()
        await core.load_key(handle, key)
        return cls(core, handle)

    async def run[Result](self, request_id: str, work: Callable[[], Awaitable[Result]]) -> Result:
        """Do a request's work, or raise `stale_record` if the key is withdrawn first."""
        if self._withdrawn:
            raise stale_record()
        task = asyncio.ensure_future(work())
        self._requests[task] = request_id
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()  # if the caller was cancelled
            del self._requests[task]
            if not self._requests:
                self._requests.clear()  # frees its table, which an idle tenant would keep
        if self._withdrawn:  # whatever the result: vLLM turns a cancellation into a 400
            raise stale_record()
        return task.result()

    async def withdraw(self) -> None:
        """End its requests first, so that no token computed without the key goes anywhere."""
        self._withdrawn = True
        if requests := self._requests.copy():
            for task in requests:
                task.cancel()
            await asyncio.wait(requests)
            # vLLM aborts a cancelled request too, but some only once they are garbage.
            await self.core.abort(set(requests.values()))
        await self.core.drop_key(self.handle)
