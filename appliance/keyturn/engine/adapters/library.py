"""Tenants' adapters: what each has, and bringing one from the disk to the worker."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from keyturn.engine.adapters.base import Base
from keyturn.engine.adapters.envelope import Damaged, Label, Reader
from keyturn.engine.adapters.reading import Reading
from keyturn.engine.adapters.residents import Resident, Residents
from keyturn.engine.adapters.shelf import Shelf
from keyturn.engine.keyring import Holder, Keyring
from keyturn.errors import ApiError, model_not_found
from keyturn.protocol.adapters import Listed, State, name_id

BATCH_BYTES = 16 << 20  # the worker takes this much between two steps
DISK_SECONDS = 30
SWEEP_SECONDS = 5

Piece = tuple[str, str, tuple[int, int], bytes]  # a factor's module, side, shape and float32 data


class Core(Protocol):
    async def load_adapter(self, number: int, pieces: list[Piece]) -> None: ...

    async def drop_adapter(self, number: int) -> None: ...


@dataclass(frozen=True)
class Loaded:
    version: str
    number: int


class Library:
    def __init__(self, base: Base, shelf: Shelf, keyring: Keyring, core: Core) -> None:
        self.base, self.shelf, self.keyring, self._core = base, shelf, keyring, core
        self._residents = Residents(base.limits.ram_mib << 20, core.drop_adapter)
        keyring.on_change = self.settle

    @asynccontextmanager
    async def lending(self, tenant: str, name: str, most: int) -> AsyncIterator[Loaded]:
        """The worker holds the adapter until this ends. `most` is how many the plan allows."""
        holder = self.keyring.holder(tenant)
        wanted, present = name_id(holder.storage_keys[0], name), holder.adapters.present
        if wanted not in present or not self.base.limits.slots:
            raise model_not_found(self.base.names[0])
        if wanted not in present[:most]:
            raise over_plan(most)
        version, load = holder.adapters.version_of(wanted), partial(self._load, holder, wanted)
        async with self._residents.holding(tenant, version, load) as resident:
            yield Loaded(version, resident.number)

    async def listed(self, tenant: str, most: int) -> list[Listed]:
        holder, found = self.keyring.holder(tenant), []
        for place, each in enumerate(holder.adapters.present):
            async with _in_time():
                label = await self.shelf.run(self.shelf.label, holder, each)
            if label:
                state = "over_plan" if place >= most else self._state(holder, label)
                shown = label.model_dump(include={"name", "rank", "size", "created"})
                found.append(Listed(id=each, state=state, **shown))
            else:
                found.append(Listed(id=each, state="missing"))
        return found

    async def settle(self, tenant: str) -> None:
        """Bring RAM and the disk in line with the tenant's record."""
        holdings, released, erased = self.keyring.holdings(tenant)
        if released:
            await self._residents.retain(tenant, {*holdings.versions.values()})
        else:
            await self._residents.evict(tenant)
        sweeping = self.shelf.run(self.shelf.sweep, tenant, holdings, erased)
        if erased or holdings.next_serial > 1:  # the others need not wait for any disk
            await asyncio.wait([sweeping], timeout=SWEEP_SECONDS)

    def _state(self, holder: Holder, label: Label) -> State:
        limits = self.base.limits
        if label.model != model_mark(holder) or label.name in self.base.names:
            return "other_model"
        too_large = self.base.ram_bytes(label.weights) > limits.ram_mib << 20
        return (
            "over_limits"
            if too_large or label.rank > limits.max_rank or not limits.slots
            else "served"
        )

    async def _load(self, holder: Holder, wanted: str, resident: Resident) -> None:
        try:
            async with _in_time():
                reader = await self.shelf.run(self.shelf.open, holder, wanted)
            try:
                if reader.label.model != model_mark(holder):
                    raise _unusable("it was added for another base model than the present one")
                await self._send(Reading(self._chunks(reader), self.base), resident)
            finally:
                self.shelf.run(reader.close)  # which would wait here for a read that hangs
        except Damaged, OSError:
            raise _unusable(
                "its file is missing or damaged. Add it again, or have the operator restore it"
            ) from None
        except ApiError as error:
            if error.code != "invalid_adapter":
                raise
            # The settings may have changed since it was added.
            raise _unusable(str(error).partition(": ")[2].rstrip(".")) from None

    async def _send(self, reading: Reading, resident: Resident) -> None:
        head = await reading.head()
        await self._residents.make_room(resident, self.base.ram_bytes(head.weights))
        batch: list[Piece] = []
        size = 0
        async for factor, _, values in reading.tensors(head):
            if size + values.nbytes > BATCH_BYTES:
                await self._core.load_adapter(resident.number, batch)
                batch, size = [], 0
            batch.append((factor.module, factor.side, factor.shape, values.tobytes()))
            size += values.nbytes
        await self._core.load_adapter(resident.number, batch)

    async def _chunks(self, reader: Reader) -> AsyncIterator[bytes]:
        while True:
            async with _in_time():
                chunk = await self.shelf.run(reader.chunk)
            if not chunk:
                return
            yield chunk


def model_mark(holder: Holder) -> str:
    return hashlib.sha256(holder.model.encode()).hexdigest()


def over_plan(most: int) -> ApiError:
    message = f"This tenant's plan allows {most} adapters. Remove one, or ask for another plan."
    return ApiError(403, "too_many_adapters", message)


def _unusable(cause: str) -> ApiError:
    return ApiError(404, "adapter_unusable", f"This adapter is not served: {cause}.", "model")


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(DISK_SECONDS):
            yield
    except TimeoutError:
        raise disk_failed() from None


def disk_failed() -> ApiError:
    return ApiError(503, "state_unavailable", "The appliance cannot use its disk. Try again.")
