"""The sharing policy: which leading parts of a prompt a tenant may read from others' work.

An item stands for 128 tokens and all before them. The policy knows nothing else of it, so any
cache of digests can use it. docs/sharing.md has the bound and its proof.
"""

import hmac
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple, Self

from keyturn_attestation.claims import Sharing
from keyturn_policies.ledger import Ledger

ITEM_TOKENS = 128
DEFAULT_Q = 0.02
WEEK = 7 * 86_400

Level = Literal["private", "catalogue", "pool"]


def is_sponsor(seed: bytes, q: float) -> bool:
    """One draw for life, so a lower q only ever removes sponsors, and no reboot redraws it."""
    return int.from_bytes(hmac.digest(seed, b"keyturn sponsor v1", "sha256")[:8]) < q * 2**64


@dataclass(frozen=True, slots=True)
class Member:
    """What a tenant's requests read, and under which name they count, if they do."""

    catalogue: bool = False
    pool: bool = False
    sponsor: str | None = None

    @classmethod
    def of(cls, name: str, seed: bytes, level: Level, accepted: Sharing, offered: Sharing) -> Self:
        """`accepted` is from the tenant's record, and `offered` from the statement."""
        pool = level == "pool" and offered.pool_q > 0
        sponsors = pool and is_sponsor(seed, min(accepted.pool_q, offered.pool_q))
        pinned = level != "private" and accepted.catalogue == offered.catalogue
        return cls(pinned, pool, name if sponsors else None)


PRIVATE = Member()


@dataclass(frozen=True)
class PoolRules:
    """Sizes are in items."""

    budget: float = inf
    per_sponsor: float = inf
    floor: int = 2
    lease: float = WEEK


class Served[Item: Hashable](NamedTuple):
    hits: int  # leading items that the request reads
    admitted: range = range(0)  # the places of its items that have entered the pool, after that
    retired: Sequence[Item] = ()  # what has left the pool, before any of those entered


class SharingPolicy[Item: Hashable]:
    """The pool's state follows from time and from sponsors' requests in order, and nothing else."""

    VOTES_PER_ENTRY = 4  # how much more a sponsor may have waiting for a second than admitted

    def __init__(self, rules: PoolRules, catalogue: Container[Item] = ()) -> None:
        self.rules, self.catalogue = rules, catalogue
        self.stopped = False
        self._empty()

    def serve(
        self, member: Member, items: Sequence[Item], eligible: int, now: float
    ) -> Served[Item]:
        """One request, of whose items the first `eligible` may be pooled."""
        retired = self.expire(now)
        pooled = leading_hits(items, self._leases) if member.pool else 0
        hits = max(pooled, leading_hits(items, self.catalogue) if member.catalogue else 0)
        if member.sponsor is None or self.stopped:
            return Served(hits, retired=retired)

        offered = items[:eligible]
        self._vote(member.sponsor, offered, now)
        start = end = min(pooled, len(offered))
        room = self.rules.per_sponsor - self._leases.held_by(member.sponsor)
        most = min(len(offered), start + room, self.rules.budget)
        while end < most and self._has_support(offered[end]):
            end += 1
        retired += self._leases.keep(member.sponsor, offered[:end], now)
        return Served(hits, range(start, end), retired)

    def expire(self, now: float) -> list[Item]:
        """What has left the pool by now. Calling this more or less often changes no answer."""
        self._withdraw(self._votes.expire(now))
        return self._leases.expire(now)

    def stop(self) -> list[Item]:
        """Empty the pool, and admit nothing until `resume`."""
        retired = self._leases.expire(inf)
        self.stopped = True
        self._empty()
        return retired

    def resume(self) -> None:
        self.stopped = False

    @property
    def size(self) -> int:
        return self._leases.size

    def _empty(self) -> None:
        rules, votes = self.rules, self.VOTES_PER_ENTRY * self.rules.per_sponsor
        self._leases = Ledger[Item](total=rules.budget, seconds=rules.lease)
        self._votes = Ledger[tuple[str, Item]](per_owner=votes, seconds=rules.lease)
        self._support = Counter[Item]()

    def _has_support(self, item: Item) -> bool:
        return self._support[item] >= self.rules.floor

    def _vote(self, sponsor: str, items: Sequence[Item], now: float) -> None:
        votes = [(sponsor, item) for item in dict.fromkeys(items)]
        self._support.update(vote[1] for vote in votes if vote not in self._votes)
        self._withdraw(self._votes.keep(sponsor, votes, now))

    def _withdraw(self, votes: Sequence[tuple[str, Item]]) -> None:
        for _, item in votes:
            self._support[item] -= 1
            if not self._support[item]:
                del self._support[item]


def leading_hits[Item: Hashable](items: Sequence[Item], held: Container[Item]) -> int:
    for count, item in enumerate(items):
        if item not in held:
            return count
    return len(items)
