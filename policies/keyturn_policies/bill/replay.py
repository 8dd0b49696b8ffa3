"""One trace under one policy, through the classes that the engine runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, inf
from operator import add
from typing import Literal

from keyturn_attestation.claims import Sharing
from keyturn_policies.bill.trace import Trace
from keyturn_policies.ledger import Ledger
from keyturn_policies.sharing import (
    DEFAULT_Q,
    WEEK,
    Level,
    Member,
    PoolRules,
    SharingPolicy,
    leading_hits,
)

CENSUSES = 100

Policy = Level | Literal["share-all"]


@dataclass(frozen=True)
class Terms:
    """Sizes are in blocks, and times in seconds."""

    policy: Policy = "private"
    q: float = DEFAULT_Q
    seed: int = 0
    keep: float = WEEK
    parking: float = inf
    per_tenant: float = inf
    pool: PoolRules = field(default_factory=PoolRules)
    catalogue: int = 0
    reboot: float = inf
    warm_up: float = 0


@dataclass(frozen=True)
class Outcome:
    """Counts of blocks. The lists have one for each tenant, the smallest first."""

    sent: list[int]
    hit: list[int]
    held: list[float]  # on average
    shared: float  # in the pool and the catalogue, on average
    peak: int  # in all
    sponsors: int

    def rate(self, tenants: slice) -> float:
        return sum(self.hit[tenants]) / max(1, sum(self.sent[tenants]))


def replay(trace: Trace, terms: Terms) -> Outcome:
    """Memory is averaged over censuses, spread evenly over the requests that count."""
    ranks = {tenant: rank for rank, tenant in enumerate(trace.tenants)}
    members = [_member(tenant, terms) for tenant in trace.tenants]
    published = terms.catalogue and terms.policy in ("catalogue", "pool")
    catalogue = trace.most_shared(terms.catalogue) if published else frozenset()
    # Tenants' keys lie this far apart in the one ledger. With no gap, all share one cache.
    gap = 0 if terms.policy == "share-all" else trace.distinct_blocks

    start, counted = trace.requests[0][0], trace.after(terms.warm_up)
    censuses = counted[:: -ceil(len(counted) / CENSUSES)]
    sent, hit, held = [0] * len(ranks), [0] * len(ranks), [0] * len(ranks)
    pooled, peak, booted = 0, 0, None

    for place, (now, tenant, blocks, eligible) in enumerate(trace.requests):
        if (boot := (now - start) // terms.reboot) != booted:
            booted = boot
            sharing = SharingPolicy[int](terms.pool, catalogue)
            parked = Ledger[int](terms.parking, terms.per_tenant, terms.keep)
        rank = ranks[tenant]
        shared = sharing.serve(members[rank], blocks, eligible, now).hits
        offset = rank * gap
        remainder = [offset + block for block in blocks[shared:]]
        own = _revive_and_park(parked, rank, remainder, now)
        if place >= counted.start:
            sent[rank] += len(blocks)
            hit[rank] += shared + own
            peak = max(peak, parked.size + sharing.size)
            if place in censuses:
                held = list(map(add, held, map(parked.held_by, ranks.values()), strict=True))
                pooled += sharing.size

    return Outcome(
        sent,
        hit,
        held=[blocks / len(censuses) for blocks in held],
        shared=pooled / len(censuses) + len(catalogue),
        peak=peak + len(catalogue),
        sponsors=sum(member.sponsor is not None for member in members),
    )


def _member(tenant: str, terms: Terms) -> Member:
    level = "private" if terms.policy == "share-all" else terms.policy
    agreed = Sharing(pool_q=terms.q)
    return Member.of(tenant, f"{terms.seed}:{tenant}".encode(), level, agreed, agreed)


def _revive_and_park(parked: Ledger[int], owner: int, keys: Sequence[int], now: float) -> int:
    parked.expire(now)
    revived = leading_hits(keys, parked)
    parked.keep(owner, keys, now)
    return revived
