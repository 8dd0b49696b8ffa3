"""The parked blocks' budgets and tiers.

The scheduler's thread makes every decision. Other threads only move bytes, so no step waits for
a copy or a disk, and whatever goes wrong in them loses a run and nothing more.
"""

import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from math import inf

from keyturn.engine.parking.files import NAME_BYTES, Files
from keyturn.engine.parking.reader import Piece, Reader
from keyturn.engine.parking.runs import Blocks, Index, Run, digests_of
from keyturn.runtime import delete_parked
from keyturn.settings import ParkingSettings
from keyturn_policies.ledger import Ledger

RUN_BYTES = 8 << 20  # a hit on part of a file reads all of it
BACKLOG_BYTES = 256 << 20  # with more than this waiting for the disk, nothing new is parked

log = logging.getLogger("keyturn")


class Store:
    def __init__(self, settings: ParkingSettings, block_bytes: int, files: Files) -> None:
        self.block_bytes, self.files, self._index = block_bytes, files, Index()
        ram, self._disk = settings.ram_mib << 20, settings.disk_mib << 20
        total = ram + self._disk
        per_tenant = settings.tenant_mib << 20 if settings.tenant_mib else total // 16
        self._run_blocks = max(1, min(RUN_BYTES, per_tenant // 8) // block_bytes)
        self.ledger = Ledger(total, per_tenant, settings.keep_hours * 3600, self._size)
        # Capped too, or one tenant could push all others to a disk that may be full.
        self.in_ram = Ledger(
            ram, max(ram // 4, per_tenant * ram // max(total, 1)), size_of=self._size
        )

        self._copier, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._reader = Reader(block_bytes, files)
        self._copied: Future[None] = self._copier.submit(lambda: None)
        self._spilled = self._written = 0  # each is changed by one thread
        self._disk_works = True
        self._writer.submit(delete_parked, files.folder.parent, files.folder)

    def park(
        self,
        handle: str,
        hashes: Sequence[bytes],
        start: int,
        copy: Callable[[range], Blocks],
        now: float,
        cap: float = inf,
    ) -> Future[None] | None:
        """Keep a prompt's blocks from `start` on. `copy` must work until the result is done.

        `cap` is how many bytes the tenant's plan lets it park.
        """
        if not self.ledger.total:
            return None
        self.expire(now)
        has_time = self._spilled - self._written <= BACKLOG_BYTES
        run_blocks = max(1, int(min(self._run_blocks, cap / 8 / self.block_bytes)))
        chain, fresh = [], {}
        for run, places in list(self._index.cover(hashes)):
            if places.stop <= start:
                continue
            if run and not run.lost and len(run) == len(places):
                chain.append(run)
            elif has_time:
                if run and run.lost:
                    self._discard([self.ledger.remove(run)])
                elif run:  # renewing all of it would keep another prompt's end for ever
                    self._index.behead(run, len(places))
                for first in range(max(start, places.start), places.stop, run_blocks):
                    part = range(first, min(first + run_blocks, places.stop))
                    new = Run(handle, digests_of(hashes[first : part.stop]), len(part))
                    chain.append(new)
                    self._index.add(new)
                    fresh[new] = part

        self._discard(self.ledger.keep(handle, chain, now, cap))
        for run, part in fresh.items():
            self._copied = self._copier.submit(self._copy, run, partial(copy, part))
        resident = [run for run in chain if run in self.ledger and not run.file]
        for run in self.in_ram.keep(handle, resident, now):
            self._spill(run)
        return self._copied if fresh else None

    def find(self, hashes: Sequence[bytes], start: int, on_disk: bool = True) -> list[Piece]:
        """The parked blocks that follow without a gap from `start`."""
        pieces = []
        for run, places in self._index.cover(hashes):
            if places.stop <= start:
                continue
            if run is None or run.lost or (run.file and not on_disk):
                break
            shift = run.stored - len(run) - places.start
            pieces.append(Piece(run, range(max(start, places.start) + shift, places.stop + shift)))
        return pieces

    def fetch[Result](
        self, pieces: Sequence[Piece], then: Callable[[Blocks], Result]
    ) -> Future[Result]:
        return self._reader.fetch(pieces, self._copied, then)

    def expire(self, now: float) -> None:
        self._discard(self.ledger.expire(now))

    def forget(self, handle: str) -> None:
        self._discard([self.ledger.remove(run) for run in self.ledger.keys_of(handle)])

    def settle(self) -> None:
        """Wait until all that was decided so far has been done."""
        for thread in (self._copier, self._writer):
            thread.submit(lambda: None).result()

    def close(self) -> None:
        self._reader.close()
        self._writer.shutdown(wait=False, cancel_futures=True)
        self._copier.shutdown(wait=False)  # the others may be waiting for its copies

    def _size(self, run: Run) -> int:
        return run.stored * self.block_bytes

    def _discard(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._index.remove(run)
            run.lost, run.data = True, None
            if run in self.in_ram:
                self.in_ram.remove(run)
            if run.file:
                self._writer.submit(self.files.delete, run.file)

    def _spill(self, run: Run) -> None:
        while self.ledger.size - self.in_ram.size > self._disk:
            self._discard([self.ledger.remove(self.ledger.oldest())])
        if run in self.ledger:
            run.file = secrets.token_bytes(NAME_BYTES)
            self._spilled += self._size(run)
            self._writer.submit(self._write, run, run.file, self._copied)

    def _copy(self, run: Run, copy: Callable[[], Blocks]) -> None:
        try:
            run.data = None if run.lost else copy()
        except Exception:
            run.lost = True
            log.exception("cannot copy blocks from the device")

    def _write(self, run: Run, name: bytes, copied: Future[None]) -> None:
        try:
            wait([copied])
            if (data := run.data) is None or run.lost:
                return
            works = self.files.write(run.handle, name, data.data.cast("B"))
            if self._disk_works and not (works or run.lost):
                log.warning("cannot park on disk, which may be full; those blocks will miss")
            self._disk_works, run.lost = works, run.lost or not works
        finally:
            run.data = None
            self._written += self._size(run)
