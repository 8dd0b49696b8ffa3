"""Joining parked runs into one buffer, on other threads than the scheduler's."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from keyturn.engine.parking.files import Files
from keyturn.engine.parking.runs import Blocks, Run

STAGING_BYTES = 256 << 20  # for all that is on its way to the device, or else one request's blocks


class Piece(NamedTuple):
    run: Run
    rows: range


def blocks_in(pieces: Iterable[Piece]) -> int:
    return sum(len(rows) for _, rows in pieces)


class Reader:
    def __init__(self, block_bytes: int, files: Files) -> None:
        self._block_bytes, self._files = block_bytes, files
        # Apart, so that a disk that hangs holds up nothing that is in RAM.
        self._from_ram, self._from_disk, self._openers = map(ThreadPoolExecutor, (2, 2, 4))
        self._spare: deque[Blocks] = deque(maxlen=1)

    def fetch[Result](
        self, pieces: Sequence[Piece], copied: Future[None], then: Callable[[Blocks], Result]
    ) -> Future[Result]:
        """Gives `then` the blocks up to the first that cannot be read. Once `copied` is done,
        every run has left the device."""
        on_disk = any(run.file for run, _ in pieces)

        def join() -> Result:
            if any(run.data is None for run, _ in pieces):
                wait([copied])
            ends = [0, *accumulate(len(rows) for _, rows in pieces)]
            blocks = self._buffer(ends[-1])
            parts = np.split(blocks, ends[1:-1])
            read = list((self._openers.map if on_disk else map)(self._read, pieces, parts))
            return then(blocks[: ends[sum(takewhile(bool, read))]])

        return (self._from_disk if on_disk else self._from_ram).submit(join)

    def close(self) -> None:
        for threads in (self._from_ram, self._from_disk, self._openers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, piece: Piece, into: Blocks) -> bool:
        run, rows = piece
        if (data := run.data) is None:
            is_whole = len(rows) == run.stored
            data = into if is_whole else np.empty((run.stored, self._block_bytes), np.uint8)
            if not (run.file and self._files.read(run.handle, run.file, data.data.cast("B"))):
                run.lost = True
                return False
        if data is not into:
            into[:] = data[rows.start : rows.stop]
        return True

    def _buffer(self, blocks: int) -> Blocks:
        """In a VM, touching fresh memory can take ten times as long as the copy itself. So the
        memory is kept for the next fetch, once nothing refers to this one's."""
        size = blocks * self._block_bytes
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) < size:
            memory = np.empty(max(size, min(2 * size, STAGING_BYTES)), np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, size)  # views of this keep it alive
        if size <= STAGING_BYTES:
            weakref.finalize(lent, self._spare.append, memory)
        return lent.reshape(blocks, self._block_bytes)
