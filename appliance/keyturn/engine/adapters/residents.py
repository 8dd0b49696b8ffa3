"""Which adapters the worker holds in RAM: those that are in use, and the latest that were."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, count
from time import monotonic
from weakref import WeakValueDictionary

from keyturn.errors import stale_record

FIRST_NUMBER = 1000  # vLLM's warm-up uses one for each slot
DRAIN_SECONDS = 5  # if a busy one has not left by then, another has to go too


@dataclass(eq=False)
class Resident:
    tenant: str
    version: str
    number: int  # by which the worker knows it; never used again
    size: int = 0
    users: int = 0
    loading: asyncio.Future[None] = field(init=False)


class Residents:
    def __init__(self, room: int, drop: Callable[[int], Awaitable[None]]) -> None:
        self._room, self._drop, self._numbers = room, drop, count(FIRST_NUMBER)
        self._offered: dict[tuple[str, str], Resident] = {}  # least recently used first
        self._retired: set[Resident] = set()  # these take no new requests, and go with their last
        self._dropping: dict[Resident, asyncio.Task[None]] = {}
        self._queue, self._changed = asyncio.Lock(), asyncio.Event()
        self._own_queues = WeakValueDictionary[str, asyncio.Lock]()  # by tenant

    @asynccontextmanager
    async def holding(
        self, tenant: str, version: str, load: Callable[[Resident], Awaitable[None]]
    ) -> AsyncIterator[Resident]:
        """Requests that come together share one `load`, which must begin with `make_room`."""
        if not (resident := self._offered.pop((tenant, version), None)):
            resident = Resident(tenant, version, next(self._numbers))
            resident.loading = asyncio.ensure_future(load(resident))
        self._offered[tenant, version] = resident
        resident.users += 1
        try:
            await asyncio.wait([resident.loading])
            if resident.loading.cancelled():  # by an eviction
                raise stale_record()
            resident.loading.result()
            yield resident
        finally:
            resident.users -= 1
            if resident in self._retired or not (resident.users or _is_loaded(resident)):
                self._retire(resident)

    async def make_room(self, newcomer: Resident, size: int) -> None:
        """In turn. A tenant may fill half, or its long requests could keep all others out."""
        async with self._own_queues.setdefault(newcomer.tenant, asyncio.Lock()):
            await self._shrink(max(self._room // 2 - size, 0), newcomer.tenant)
            async with self._queue:
                await self._shrink(self._room - size)
                newcomer.size = size

    async def retain(self, tenant: str, versions: set[str]) -> None:
        """Its other adapters go, each as soon as its running requests have ended."""
        for resident in [*self._offered.values()]:
            if resident.tenant == tenant and resident.version not in versions:
                self._retire(resident)
        await self._dropped(tenant)

    async def evict(self, tenant: str) -> None:
        """At once, for a tenant whose requests can no longer run."""
        for resident in [*self._offered.values(), *self._retired]:
            if resident.tenant == tenant:
                self._retire(resident, now=True)
        await self._dropped(tenant)

    async def _shrink(self, most: int, tenant: str | None = None) -> None:
        """If it takes a busy one's room, that one's new requests queue behind the newcomer."""

        def among(*groups: Iterable[Resident]) -> list[Resident]:
            return [each for each in chain(*groups) if each.size and tenant in (None, each.tenant)]

        keep, deadline = most, monotonic() + DRAIN_SECONDS
        while _size(among(self._offered.values(), self._retired, self._dropping)) > most:
            if (staying := among(self._offered.values())) and _size(staying) > keep:
                self._retire(min(staying, key=lambda other: other.users > 0))
            elif monotonic() >= deadline:
                keep, deadline = most - _size(among(self._retired)), monotonic() + DRAIN_SECONDS
            else:
                self._changed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), deadline - monotonic())

    def _retire(self, resident: Resident, *, now: bool = False) -> None:
        if self._offered.get(key := (resident.tenant, resident.version)) is resident:
            del self._offered[key]
            self._retired.add(resident)
        if resident in self._retired and (now or not resident.users):
            self._retired.remove(resident)
            resident.loading.cancel()
            self._dropping[resident] = asyncio.create_task(self._unload(resident))

    async def _unload(self, resident: Resident) -> None:
        await asyncio.wait([resident.loading])
        with suppress(Exception):  # only a dead engine fails this, and that holds nothing
            await self._drop(resident.number)
        del self._dropping[resident]
        self._changed.set()

    async def _dropped(self, tenant: str) -> None:
        if tasks := [task for each, task in self._dropping.items() if each.tenant == tenant]:
            await asyncio.wait(tasks)


def _size(residents: Iterable[Resident]) -> int:
    return sum(each.size for each in residents)


def _is_loaded(resident: Resident) -> bool:
    loading = resident.loading
    return loading.done() and not loading.cancelled() and not loading.exception()
