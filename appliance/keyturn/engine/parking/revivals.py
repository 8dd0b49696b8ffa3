"""Parked blocks on their way back to the device, for requests that wait in the queue."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from torch import Tensor

from keyturn.engine.parking.reader import STAGING_BYTES, blocks_in
from keyturn.engine.parking.runs import Blocks
from keyturn.engine.parking.store import Store

FETCH_SECONDS = 10  # a disk that takes longer is a miss


@dataclass(frozen=True)
class _Fetch:
    start: int
    first_hash: bytes
    size: int
    deadline: float
    staged: Future[Tensor]


class Revivals:
    def __init__(self, store: Store, to_device: Callable[[Blocks], Tensor]) -> None:
        self._store, self._to_device = store, to_device
        self._fetches: dict[str, _Fetch] = {}
        self._overdue: Future[Tensor] | None = None
        self._crowded = self._held_up = False
        self._asking: set[str] = set()

    def staged(self, name: str, hashes: Sequence[bytes], start: int, now: float) -> int | None:
        """How many blocks are ready from `start` on, or None if the request must ask again."""
        self._asking.add(name)
        fetch = self._fetches.get(name)
        if fetch is None or start < fetch.start:  # the device has lost blocks meanwhile
            self.end(name)
            return self._begin(name, hashes, start, now)
        if not fetch.staged.done():
            if now < fetch.deadline:
                return None
            if fetch.staged.running():
                self._overdue = fetch.staged
            return 0
        if fetch.staged.exception():
            return 0
        return max(0, fetch.start + len(fetch.staged.result()) - start)

    def take(self, name: str, blocks: int) -> Tensor:
        return self._fetches.pop(name).staged.result()[-blocks:]

    def end(self, name: str) -> None:
        if fetch := self._fetches.pop(name, None):
            fetch.staged.cancel()

    def under_way(self) -> list[Future[Tensor]]:
        return [fetch.staged for fetch in self._fetches.values() if not fetch.staged.done()]

    def next_step(self) -> None:
        if self._crowded or self._held_up:  # by a request that has lost its place in the queue?
            for name in self._fetches.keys() - self._asking:
                self.end(name)
        self._crowded = self._held_up = False
        self._asking.clear()

    def _begin(self, name: str, hashes: Sequence[bytes], start: int, now: float) -> int | None:
        if self._overdue and self._overdue.done():
            self._overdue = None
        if not (pieces := self._store.find(hashes, start, on_disk=not self._overdue)):
            return 0
        size, others = blocks_in(pieces) * self._store.block_bytes, self._fetches.values()
        # Choices of one prompt would each fetch what the first brings for all.
        if any(other.first_hash == hashes[start] for other in others):
            self._held_up = True
            return None
        # Those behind wait too, or small ones could keep a large one out for ever.
        self._crowded |= bool(others) and size + sum(each.size for each in others) > STAGING_BYTES
        if not self._crowded:
            staged = self._store.fetch(pieces, self._to_device)
            self._fetches[name] = _Fetch(start, hashes[start], size, now + FETCH_SECONDS, staged)
        return None
