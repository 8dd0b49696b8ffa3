"""Requests in the order in which they came, and their tenants by size."""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from hashlib import sha256
from operator import itemgetter
from typing import NamedTuple


class Request(NamedTuple):
    time: float
    tenant: str
    blocks: Sequence[Hashable]
    eligible: int


class Trace:
    """Blocks are renumbered, so that a number stands for a block and all before it."""

    def __init__(self, requests: Iterable[Request]) -> None:
        numbers: dict[tuple[int, Hashable], int] = {}
        self.requests: list[tuple[float, str, tuple[int, ...], int]] = []
        for time, tenant, blocks, eligible in requests:
            last = -1
            chained = [last := numbers.setdefault((last, block), len(numbers)) for block in blocks]
            self.requests.append((time, sys.intern(tenant), tuple(chained), eligible))
        self.requests.sort(key=itemgetter(0))
        self.distinct_blocks = len(numbers)
        self.sizes = Counter(tenant for _, tenant, _, _ in self.requests)
        # Ids often count up with time, so ties broken by id would favour the cold start.
        self.tenants = sorted(self.sizes, key=lambda name: (self.sizes[name], _digest(name)))

    def after(self, seconds: float) -> range:
        """The places of the requests that come at least so long after the first."""
        first = bisect_left(self.requests, self.requests[0][0] + seconds, key=itemgetter(0))
        return range(first, len(self.requests))

    def most_shared(self, count: int) -> frozenset[int]:
        """The eligible blocks that most tenants send: a catalogue chosen with hindsight."""
        prompts = {(tenant, blocks[:eligible]) for _, tenant, blocks, eligible in self.requests}
        sent = {(tenant, block) for tenant, blocks in prompts for block in blocks}
        senders = Counter(block for _, block in sent)
        # A block has a lower number than those after it, so none is chosen without its start.
        ranked = sorted((-many, block) for block, many in senders.items() if many > 1)
        return frozenset(block for _, block in ranked[:count])


def _digest(name: str) -> bytes:
    return sha256(name.encode()).digest()
