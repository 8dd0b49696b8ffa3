"""Which parked run holds which of a prompt's blocks.

A block's hash covers its partition and all blocks before it. So each hash is in one run at most,
and a prompt that has it also has that run's first: one entry for each run finds them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DIGEST_BYTES = 16

Blocks = NDArray[np.uint8]  # [blocks, bytes of a block]


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive blocks of one prompt, which move together."""

    handle: str
    digests: bytes  # of its last blocks; the ones before have moved to a newer run
    stored: int
    data: Blocks | None = None
    file: bytes | None = None
    lost: bool = False

    def __len__(self) -> int:
        return len(self.digests) // DIGEST_BYTES


def digests_of(hashes: Sequence[bytes]) -> bytes:
    return b"".join([each[:DIGEST_BYTES] for each in hashes])


class Index:
    def __init__(self) -> None:
        self._runs: dict[bytes, Run] = {}

    def add(self, run: Run) -> None:
        self._runs[run.digests[:DIGEST_BYTES]] = run

    def remove(self, run: Run) -> None:
        del self._runs[run.digests[:DIGEST_BYTES]]

    def behead(self, run: Run, blocks: int) -> None:
        self.remove(run)
        run.digests = run.digests[blocks * DIGEST_BYTES :]
        self.add(run)

    def cover(self, hashes: Sequence[bytes]) -> Iterator[tuple[Run | None, range]]:
        """All the prompt's places in order, with the run that begins with them, if any."""
        gap = place = 0
        while place < len(hashes):
            run = self._runs.get(hashes[place][:DIGEST_BYTES])
            if run is None:
                place += 1
                continue
            if gap < place:
                yield None, range(gap, place)
            count = min(len(run), len(hashes) - place)
            while not run.digests.startswith(
                hashes[place + count - 1][:DIGEST_BYTES], (count - 1) * DIGEST_BYTES
            ):
                count -= 1
            yield run, range(place, place + count)
            gap = place = place + count
        if gap < place:
            yield None, range(gap, place)
