"""Holding accounts to their plans.

The requests admitted within any 60 seconds, and their tokens, stay within the plan. A request
counts at the most that it could use until it ends, so those that run together cannot overshoot.
Nothing here waits, so a caller on one thread needs no lock.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from keyturn_policies.plans import Plan

MINUTE = 60
ANSWER_FLOOR = 1024  # tokens; see `allowance`

Limit = Literal["requests", "tokens", "concurrency", "context", "n", "users"]


@dataclass
class OverPlan(Exception):
    limit: Limit
    allowed: int
    asked: int
    wait: float | None = None  # until it may fit, in seconds. None: it never will.


class Size(NamedTuple):
    """A request, once it is tokenized."""

    prompt_tokens: int
    longest_prompt: int
    choices: int
    max_tokens: int  # for each choice


@dataclass(frozen=True, slots=True)
class Left:
    """What is left of a minute's limits, and the seconds until all of each is back."""

    requests: int
    tokens: int
    reset: float


@dataclass(slots=True)
class Reservation:
    account: str
    time: float
    requests: int
    tokens: int
    unsettled: int = 0
    expired: bool = False


@dataclass(slots=True)
class _Window:
    reservations: list[Reservation] = field(default_factory=list)  # a deque starts at 760 bytes
    requests: int = 0
    tokens: int = 0
    unsettled: int = 0  # of those, what running requests have reserved


def allowance(plan: Plan, size: Size, stated: bool) -> int:
    """The tokens that each choice may generate. `stated`: the caller chose `size.max_tokens`.

    Otherwise a request gets one slot's share of the minute, so that all slots can be in use at
    once, but on a small plan still enough for an answer. It never depends on what else is running.
    """
    most, least = size.max_tokens, size.max_tokens if stated else 1
    if plan.context and size.longest_prompt + least > plan.context:
        raise OverPlan("context", plan.context, size.longest_prompt + least)
    if (needed := size.prompt_tokens + size.choices * least) > plan.tokens_per_minute:
        raise OverPlan("tokens", plan.tokens_per_minute, needed)
    if stated:
        return most
    share = plan.tokens_per_minute // plan.concurrency - size.prompt_tokens
    floor = min(ANSWER_FLOOR * size.choices, plan.tokens_per_minute // 4)
    total = min(max(share, floor), plan.tokens_per_minute - size.prompt_tokens)
    if plan.context:
        most = min(most, plan.context - size.longest_prompt)
    return min(most, max(1, total // size.choices))


class Limiter:
    """Keeps nothing for an account that has been idle for a minute."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._in_flight: Counter[str] = Counter()
        self._windows: dict[str, _Window] = {}
        self._by_age: deque[Reservation] = deque()

    def enter(self, account: str, plan: Plan, choices: int) -> None:
        """Take a slot, which `leave` must give back. Refuses what it can without a tokenizer."""
        if choices > plan.n:
            raise OverPlan("n", plan.n, choices)
        self._require(account, plan, 0)
        if self._in_flight[account] >= plan.concurrency:
            raise OverPlan("concurrency", plan.concurrency, self._in_flight[account] + 1, wait=1)
        self._in_flight[account] += 1

    def leave(self, account: str) -> None:
        self._in_flight[account] -= 1
        if not self._in_flight[account]:
            del self._in_flight[account]

    def reserve(self, account: str, plan: Plan, tokens: int) -> Reservation:
        self._require(account, plan, tokens)
        reservation = Reservation(account, self._clock(), 0, 0)
        self._by_age.append(reservation)
        self._windows.setdefault(account, _Window()).reservations.append(reservation)
        self._count(reservation, 1, tokens, unsettled=tokens)
        return reservation

    def settle(self, reservation: Reservation, tokens: int, requests: int = 1) -> None:
        """Count what a request has used in place of what it reserved."""
        self._count(reservation, requests, tokens, unsettled=0)

    def _count(self, reservation: Reservation, requests: int, tokens: int, unsettled: int) -> None:
        if not reservation.expired:
            window = self._windows[reservation.account]
            window.requests += requests - reservation.requests
            window.tokens += tokens - reservation.tokens
            window.unsettled += unsettled - reservation.unsettled
            reservation.requests, reservation.tokens = requests, tokens
            reservation.unsettled = unsettled

    def left(self, account: str, plan: Plan) -> Left:
        window = self._window(account)
        last = window.reservations[-1] if window.reservations else None
        return Left(
            max(0, plan.requests_per_minute - window.requests),
            max(0, plan.tokens_per_minute - window.tokens),
            self._seconds_left(last) if last else 0,
        )

    def _require(self, account: str, plan: Plan, tokens: int) -> None:
        window = self._window(account)
        if tokens > plan.tokens_per_minute:
            raise OverPlan("tokens", plan.tokens_per_minute, tokens)
        extra_requests = window.requests + 1 - plan.requests_per_minute
        extra_tokens = window.tokens + tokens - plan.tokens_per_minute
        too_many, wait = extra_requests > 0, None
        if not too_many and 0 < extra_tokens <= window.unsettled:
            # Most requests end with far fewer tokens than they reserved, and clients sleep as told.
            raise OverPlan("tokens", plan.tokens_per_minute, tokens, wait=1)
        for reservation in window.reservations:
            if extra_requests <= 0 and extra_tokens <= 0:
                break
            extra_requests -= reservation.requests
            extra_tokens -= reservation.tokens
            wait = self._seconds_left(reservation)
        if too_many:
            raise OverPlan("requests", plan.requests_per_minute, 1, wait)
        if wait is not None:
            raise OverPlan("tokens", plan.tokens_per_minute, tokens, wait)

    def _window(self, account: str) -> _Window:
        start = self._clock() - MINUTE
        while self._by_age and self._by_age[0].time <= start:
            oldest = self._by_age.popleft()
            self.settle(oldest, 0, requests=0)
            oldest.expired = True
            reservations = self._windows[oldest.account].reservations
            del reservations[0]
            if not reservations:
                del self._windows[oldest.account]
        return self._windows.get(account) or _Window()

    def _seconds_left(self, reservation: Reservation) -> float:
        return max(0, reservation.time + MINUTE - self._clock())
