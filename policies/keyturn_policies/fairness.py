"""Whose requests take part in the engine's next step.

The tenant with the least weighted service goes first, as in the Virtual Token Counter (Sheng et
al., OSDI 2024). That orders a queue, but a burst that is let in still slows every step. So a
tenant's part of one step is bounded too, and one that fills the engine has to make room.
"""

import heapq
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from statistics import median_low
from typing import Protocol

INPUT_COST, OUTPUT_COST = 1, 2
LOOK_AHEAD = 256  # into a tenant's line, so that jobs which cannot start do not slow every step


class Job(Protocol):
    @property
    def tenant(self) -> Hashable: ...

    @property
    def adapter(self) -> Hashable | None: ...

    @property
    def unread(self) -> int:
        """Tokens to compute before its next answer token, at most. 0 while it only answers."""

    def can_start(self) -> bool: ...


@dataclass(frozen=True)
class Capacity:
    sequences: int
    step_tokens: int
    prefill_tokens: int  # of one tenant in one step
    burst_sequences: int  # what all tenants together may add to their shares of a step
    adapters: int = 0


@dataclass(slots=True, eq=False)
class _Tenant[J: Job]:
    service: float
    weight: float
    running: deque[J] = field(default_factory=deque)  # the longest unserved first
    waiting: deque[J] = field(default_factory=deque)

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def crowding(self) -> float:
        return len(self.running) / self.weight


@dataclass(slots=True)
class Turn[J: Job]:
    preempted: list[J] = field(default_factory=list)
    going_on: set[J] = field(default_factory=set)  # the other running jobs pause
    starting: list[J] = field(default_factory=list)  # these may, in this order
    prefill_tokens: Counter[Hashable] = field(default_factory=Counter)  # by tenant


class FairQueue[J: Job]:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._active: dict[Hashable, _Tenant[J]] = {}
        self._ahead: OrderedDict[Hashable, float] = OrderedDict()  # the service of idle tenants

    def add(self, job: J, weight: float) -> None:
        tenant = self._active.get(job.tenant) or _Tenant(self._ahead.pop(job.tenant, 0), weight)
        if not tenant.waiting:  # what it left unused is no credit
            tenant.service = max(tenant.service, self._level())
        tenant.weight = weight
        tenant.waiting.append(job)
        self._active[job.tenant] = tenant

    def start(self, job: J) -> None:
        tenant = self._active[job.tenant]
        tenant.waiting.remove(job)
        tenant.running.append(job)

    def preempt(self, job: J) -> None:
        tenant = self._active[job.tenant]
        tenant.running.remove(job)
        tenant.waiting.appendleft(job)

    def charge(self, job: J, inputs: int, outputs: int) -> None:
        tenant = self._active[job.tenant]
        tenant.service += (INPUT_COST * inputs + OUTPUT_COST * outputs) / tenant.weight

    def remove(self, job: J) -> None:
        tenant = self._active[job.tenant]
        (tenant.running if job in tenant.running else tenant.waiting).remove(job)
        if not tenant:
            self._ahead[job.tenant] = self._active.pop(job.tenant).service
            level = self._level() if self._active else float("inf")
            while self._ahead and next(iter(self._ahead.values())) <= level:
                self._ahead.popitem(last=False)

    def crowding(self, job: J) -> float:
        """When the cache runs out, the job with the most should go."""
        return self._active[job.tenant].crowding

    def plan(self, cache_is_full: bool) -> Turn[J]:
        """Its preemptions count as done. The caller reports each job that it does `start`."""
        turn = Turn[J]()
        if tenants := sorted(self._active.values(), key=lambda t: (t.service, t.crowding)):
            seats = self._seats(tenants)
            self._choose_starts(turn, tenants, seats, cache_is_full)
            for tenant in tenants:
                for _ in range(min(seats[tenant], len(tenant.running))):
                    turn.going_on.add(tenant.running[0])
                    tenant.running.rotate(-1)
            self._share_prefill(turn, cache_is_full)
        return turn

    def _level(self) -> float:
        """The service of the least served who waits. If none does, nobody is owed anything."""
        tenants = self._active.values()
        most = max((tenant.service for tenant in tenants), default=0)
        return min((tenant.service for tenant in tenants if tenant.waiting), default=most)

    def _seats(self, tenants: list[_Tenant[J]]) -> dict[_Tenant[J], int]:
        """Each may run as many jobs as the median tenant has. More than that is a burst."""
        usual = median_low(len(tenant) / tenant.weight for tenant in tenants)
        seats, spare = {}, self.capacity.burst_sequences
        for tenant in tenants:
            share = max(1, round(usual * tenant.weight))
            more = min(spare, max(0, len(tenant) - share))
            seats[tenant], spare = share + more, spare - more
        return seats

    def _choose_starts(
        self,
        turn: Turn[J],
        tenants: list[_Tenant[J]],
        seats: dict[_Tenant[J], int],
        cache_is_full: bool,
    ) -> None:
        running = [job for tenant in tenants for job in tenant.running]
        free = self.capacity.sequences - len(running)
        adapters, leaving = {job.adapter for job in running} - {None}, None
        offered: Counter[Hashable] = Counter()

        def startable(tenant: _Tenant[J]) -> Iterator[tuple[float, J]]:
            """Each with the service that the tenant will have had by then."""
            service, room = tenant.service, seats[tenant] - len(tenant.running)
            for job in list(islice(tenant.waiting, LOOK_AHEAD)):
                if offered[job.tenant] >= room:
                    return
                if job.can_start():
                    yield service, job
                    service += INPUT_COST * job.unread / tenant.weight

        lines = [startable(tenant) for tenant in tenants if tenant.waiting]
        for _, job in heapq.merge(*lines, key=itemgetter(0)):
            tenant = self._active[job.tenant]
            if job.adapter is not None:
                if job.adapter not in adapters and len(adapters) >= self.capacity.adapters:
                    leaving = leaving or self._vacate_adapter(turn, tenant)
                    continue
                if job.adapter == leaving:  # or its slot might never come free
                    continue
            if not offered[job.tenant] and (free <= 0 or (cache_is_full and not turn.starting)):
                free += self._displace(turn, tenant)
            if free <= 0:
                return
            turn.starting.append(job)
            adapters |= {job.adapter} - {None}
            offered[job.tenant] += 1
            free -= 1

    def _displace(self, turn: Turn[J], claimant: _Tenant[J]) -> bool:
        """Only a tenant with twice the claimant's part gives way, so that no two take turns."""
        part = (len(claimant.running) + 1) / claimant.weight
        rivals = [t for t in self._served_since(claimant) if len(t.running) > 1]
        if not rivals or (rival := max(rivals, key=lambda t: t.crowding)).crowding < 2 * part:
            return False
        self._take_out(turn, rival.running[-1])
        return True

    def _vacate_adapter(self, turn: Turn[J], claimant: _Tenant[J]) -> Hashable | None:
        """The adapter that is to leave the device: at once, if its tenant has several there."""

        def held(tenant: _Tenant[J]) -> Counter[Hashable]:
            return Counter(job.adapter for job in tenant.running if job.adapter is not None)

        choices = [
            (len(adapters), -jobs, adapter, tenant)
            for tenant in self._served_since(claimant)
            for adapters in [held(tenant)]
            for adapter, jobs in adapters.items()
        ]
        if not choices:
            return None
        slots, _, adapter, tenant = max(choices, key=lambda choice: choice[:2])
        if slots >= len(held(claimant)) + 2:
            for job in [job for job in tenant.running if job.adapter == adapter]:
                self._take_out(turn, job)
        return adapter

    def _served_since(self, claimant: _Tenant[J]) -> list[_Tenant[J]]:
        """Those who would not be first in line for what they give up."""
        return [tenant for tenant in self._active.values() if tenant.service >= claimant.service]

    def _take_out(self, turn: Turn[J], job: J) -> None:
        self.preempt(job)
        turn.preempted.append(job)

    def _share_prefill(self, turn: Turn[J], cache_is_full: bool) -> None:
        reading = [job for job in turn.going_on if job.unread]
        left = self.capacity.step_tokens - (len(turn.going_on) - len(reading))

        def place(job: J) -> tuple[bool, float]:
            # One that cannot start for lack of cache must not hold up those that will free it.
            return cache_is_full and job not in turn.going_on, self._active[job.tenant].service

        for job in sorted([*turn.starting, *reading], key=place):
            room = self.capacity.prefill_tokens - turn.prefill_tokens[job.tenant]
            turn.prefill_tokens[job.tenant] += (tokens := min(job.unread, room, left))
            left -= tokens
