"""An upload's way to the disk: checked and encrypted as it streams in."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from keyturn.engine.adapters.base import quoted, refusal
from keyturn.engine.adapters.envelope import Label
from keyturn.engine.adapters.library import Library, disk_failed, model_mark, over_plan
from keyturn.engine.adapters.reading import Head, Reading
from keyturn.engine.keyring import Holder
from keyturn.errors import ApiError
from keyturn.protocol.adapters import name_id
from keyturn.protocol.holdings import MAX_SERIAL

AT_ONCE = 16
AT_ONCE_FOR_A_TENANT = 2
GRACE_SECONDS = 120
SLOWEST_BYTES_PER_SECOND = 100_000


class Uploads:
    def __init__(self, library: Library) -> None:
        self._library, self._shelf = library, library.shelf
        self._senders: list[str] = []

    async def receive(self, tenant: str, body: AsyncIterator[bytes], size: int, most: int) -> str:
        """Gives the file's version. Nothing that is served changes until the record names that."""
        if len(self._senders) >= AT_ONCE or self._senders.count(tenant) >= AT_ONCE_FOR_A_TENANT:
            raise ApiError(429, "too_many_uploads", "Too many uploads are under way. Try again.")
        self._senders.append(tenant)
        try:
            async with asyncio.timeout(GRACE_SECONDS + size / SLOWEST_BYTES_PER_SECOND):
                return await self._store(tenant, Reading(body, self._library.base), size, most)
        except TimeoutError:
            raise ApiError(408, "upload_too_slow", "The upload took too long.") from None
        except OSError as error:
            logging.getLogger("keyturn").error("cannot store an adapter: %s", error.strerror)
            raise disk_failed() from None
        finally:
            self._senders.remove(tenant)

    async def _store(self, tenant: str, reading: Reading, size: int, most: int) -> str:
        head = await reading.head()
        holder = self._library.keyring.holder(tenant)
        named = name_id(holder.storage_keys[0], head.name)
        self._check(head, size, holder)
        if len({*holder.adapters.present} - {named}) >= most:
            raise over_plan(most)
        label = Label(
            name=head.name,
            model=model_mark(holder),
            created=int(time.time()),
            rank=head.rank,
            weights=head.weights,
            size=size,
        )
        draft = await self._shelf.run(self._shelf.draft, holder, named, label)
        try:
            await self._shelf.run(draft.write, head.raw)
            async for _, data, _ in reading.tensors(head):
                await self._shelf.run(draft.write, data)
            stored = await self._shelf.run(draft.finish)
            self._library.keyring.holder(tenant)  # it may have been erased or removed meanwhile
            await self._shelf.run(draft.keep, stored)
        finally:
            self._shelf.run(draft.close)
        await self._library.settle(tenant)
        return stored

    def _check(self, head: Head, size: int, holder: Holder) -> None:
        # Whoever stole a credential may have released a key of their own choosing.
        if head.key_check != name_id(holder.storage_keys[-1], head.name):
            raise ApiError(409, "keys_differ", "The engine holds other keys for this tenant.")
        if head.name in self._library.base.names:
            raise refusal(f"{quoted(head.name)} is a name of the base model; choose another")
        if head.size != size:
            fault = "is cut short" if size < head.size else "goes on after its last tensor"
            raise refusal(f"its file {fault}")
        if holder.adapters.next_serial > MAX_SERIAL:
            raise refusal("this tenant's record has no serial number left")
