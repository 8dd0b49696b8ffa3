"""One generation's way through its plan, and what it is charged."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from keyturn.gateway.ledger import Entry, Ledger
from keyturn.gateway.metrics import Metrics
from keyturn.gateway.refusals import rate_limit_headers, refusal
from keyturn.gateway.schemas import Generation
from keyturn.gateway.state import Account
from keyturn.protocol.tokens import Token
from keyturn_policies.limiter import Limiter, OverPlan, Reservation, Size, allowance
from keyturn_policies.plans import Plan

UNRECORDED_TOKENS = 32  # a stream delivers fewer than this beyond what is on disk
CLIENT_LEFT = 499  # nginx's status for it


@dataclass(frozen=True)
class Books:
    """What all meters share."""

    ledger: Ledger
    limiter: Limiter = field(default_factory=lambda: Limiter(time.monotonic))
    metrics: Metrics = field(default_factory=Metrics)


class Meter:
    def __init__(self, books: Books, account: Account, plan: Plan, token: Token) -> None:
        self.generated = 0
        self.abandoned = False
        self._books, self._account, self._plan, self._token = books, account, plan, token
        self._has_slot = self._ended = self._delivering = False
        self._prompt_tokens = self._discarded_prompt = self._discarded_completion = 0
        self._reservation: Reservation | None = None
        self._entry: Entry | None = None

    def enter(self, generation: Generation) -> None:
        """Take a slot, which `end` gives back."""
        self._books.ledger.require_room(self._account.id)
        with self._refusing():
            self._books.limiter.enter(self._account.id, self._plan, generation.choices)
        self._has_slot, self._generation = True, generation
        self._books.metrics.in_flight.inc()

    def begin(self) -> None:
        """Before each attempt. One that a rotation cut short is charged, or work could be free."""
        if self._reservation:
            used = self._prompt_tokens + self.generated
            self._books.limiter.settle(self._reservation, used, requests=0)
            self._discarded_prompt += self._prompt_tokens
            self._discarded_completion += self.generated
            self._reservation, self._prompt_tokens, self.generated = None, 0, 0

    def admit(self, size: Size) -> int:
        """Reserve all that the request could use. Returns the tokens that each choice may have."""
        limiter, size = self._books.limiter, self._generation.fitted(size)
        with self._refusing():
            users = self._books.ledger.users_with_newcomer(self._account.id, self._token.uid)
            if users and users > self._plan.users:  # each is kept for good
                raise OverPlan("users", self._plan.users, users)
            each = allowance(self._plan, size, self._generation.states_length)
            most = size.prompt_tokens + size.choices * each
            self._reservation = limiter.reserve(self._account.id, self._plan, most)
        self._entry = self._entry or self._books.ledger.entry(self._account.id, self._token)
        self._prompt_tokens = size.prompt_tokens
        return each

    def deliver(self) -> None:
        """Before each event of a stream."""
        assert self._entry
        completion_tokens = self._discarded_completion + self.generated
        unrecorded = completion_tokens - self._entry.completion_tokens
        if not self._delivering or unrecorded >= UNRECORDED_TOKENS:
            self._delivering = True
            prompt_tokens = self._discarded_prompt + self._prompt_tokens
            self._books.ledger.advance(self._entry, prompt_tokens, completion_tokens)

    def abandon(self) -> None:
        """When the connection is done with. Does nothing after `end`."""
        self.abandoned = True
        self.end(CLIENT_LEFT)

    def end(self, status: int = 200) -> None:
        """Before the answer's last byte."""
        if self._ended:
            return
        self._ended, books = True, self._books
        if self._has_slot:
            books.limiter.leave(self._account.id)
            books.metrics.in_flight.dec()
        # A prompt is free only if it was the appliance that did nothing with it.
        worked = status == 200 or self.generated or self._delivering or self.abandoned
        prompt_tokens = self._prompt_tokens if worked and self._entry else 0
        if self._reservation:
            books.limiter.settle(self._reservation, prompt_tokens + self.generated)
        if not self._entry or (status < 500 and not (worked or self._discarded_prompt)):
            books.metrics.count(self._account.plan, "limited" if status == 429 else "refused")
            return
        tokens = self._discarded_prompt + prompt_tokens, self._discarded_completion + self.generated
        books.ledger.close(self._entry, *tokens, completed=status == 200)
        outcome = "completed" if status == 200 else "abandoned" if self.abandoned else "failed"
        books.metrics.count(self._account.plan, outcome, *tokens)

    def headers(self) -> dict[str, str]:
        left = self._books.limiter.left(self._account.id, self._plan)
        return rate_limit_headers(self._plan, left)

    @staticmethod
    @contextmanager
    def _refusing() -> Iterator[None]:
        try:
            yield
        except OverPlan as over:
            raise refusal(over) from None
