"""Writing usage down.

A commit here reaches the kernel, which outlives a killed process, but does not wait for the disk.
What cannot be written stays in memory until it can. A damaged file will never take it, so then
nothing more is served.
"""

import logging
import secrets
import sqlite3
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from pathlib import Path
from typing import NamedTuple

import gevent

from keyturn.errors import ApiError
from keyturn.gateway.usage import ADD_COUNTS, ADD_METER, COUNTS
from keyturn.protocol.tokens import Token
from keyturn.protocol.usage import HOUR

MAX_UNWRITTEN = 20_000  # rows. Writing them all holds the worker up for a fifth of a second.
MAX_UNWRITTEN_EACH = 2_000  # of one account, which so cannot stop the others
RETRY_SECONDS = 1
DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
NOTHING = (0,) * len(COUNTS)

log = logging.getLogger("keyturn")


class Place(NamedTuple):
    account: str
    user: str
    label: str | None
    hour: int


@dataclass(slots=True)
class Entry:
    """What has been recorded of one request."""

    place: Place
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Ledger:
    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self._db = sqlite3.connect(path, timeout=0)
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._clock, self._run = clock, secrets.randbits(47)
        self._retry: gevent.Greenlet | None = None
        self._last_found: tuple[str, str] | None = None
        self._waiting: dict[str, set[Place]] = {}  # the unwritten places of each account
        self._damaged = False
        self.unwritten: dict[Place, tuple[int, ...]] = {}
        self.running: Counter[Place] = Counter()  # recorded in part, and no failure so far

    def entry(self, account: str, token: Token) -> Entry:
        """All of a request counts in the hour in which it is admitted."""
        place = Place(account, token.uid or "", token.label, int(self._clock() // HOUR))
        if not self._has_meter(account, place.user):  # so that the next newcomer counts this one
            self._add(place, NOTHING)
        return Entry(place)

    def users_with_newcomer(self, account: str, user: str | None) -> int | None:
        """How many users the account would have, or None unless this is a new one."""
        if not user or self._has_meter(account, user):
            return None
        waiting = {place.user for place in self._waiting.get(account, ()) if place.user}
        if user in waiting:
            return None
        query = "SELECT count(*) FROM meters WHERE account = ? AND user > ''"
        written: int = self._db.execute(query, (account,)).fetchone()[0]
        return written + sum(not self._has_meter(account, each) for each in waiting) + 1

    def advance(self, entry: Entry, prompt_tokens: int, completion_tokens: int) -> None:
        if not entry.requests:
            self.running[entry.place] += 1
        self._record(entry, prompt_tokens, completion_tokens, completed=False)

    def close(
        self, entry: Entry, prompt_tokens: int, completion_tokens: int, completed: bool
    ) -> None:
        if entry.requests:
            self.running[entry.place] -= 1
            if not self.running[entry.place]:
                del self.running[entry.place]
        self._record(entry, prompt_tokens, completion_tokens, completed)

    def require_room(self, account: str) -> None:
        full = len(self.unwritten) >= MAX_UNWRITTEN
        if self._damaged or full or len(self._waiting.get(account, ())) >= MAX_UNWRITTEN_EACH:
            raise _unwritable()

    def require_written(self) -> None:
        if not self.write():
            raise _unwritable()

    def write(self) -> bool:
        """Whether all is now on disk. If not, it keeps trying."""
        try:
            with self._db:
                for (account, user, label, hour), counts in self.unwritten.items():
                    self._db.execute(ADD_METER, (account, user, label))
                    self._db.execute(ADD_COUNTS, (account, user, hour, self._run, *counts))
        except sqlite3.Error as error:
            cause = getattr(error, "sqlite_errorname", "failed")
            self._damaged = cause.startswith(DAMAGE)
            if self._retry is None:
                log.error("usage waits in memory: %s", cause)
                self._retry = gevent.spawn(self._keep_trying)
            return False
        self.unwritten.clear()
        self._waiting.clear()
        self._damaged = False
        return True

    def _record(
        self, entry: Entry, prompt_tokens: int, completion_tokens: int, completed: bool
    ) -> None:
        more = (
            1 - entry.requests,
            completed,
            prompt_tokens - entry.prompt_tokens,
            completion_tokens - entry.completion_tokens,
        )
        entry.requests = 1
        entry.prompt_tokens, entry.completion_tokens = prompt_tokens, completion_tokens
        self._add(entry.place, more)

    def _add(self, place: Place, more: tuple[int, ...]) -> None:
        before = self.unwritten.get(place, NOTHING)
        self.unwritten[place] = tuple(map(add, before, more, strict=True))
        self._waiting.setdefault(place.account, set()).add(place)
        if self._retry is None:
            self.write()

    def _has_meter(self, account: str, user: str) -> bool:
        """An admission asks twice, and no meter is ever deleted."""
        query, meter = "SELECT 1 FROM meters WHERE account = ? AND user = ?", (account, user)
        if meter != self._last_found and self._db.execute(query, meter).fetchall():
            self._last_found = meter
        return meter == self._last_found

    def _keep_trying(self) -> None:
        while self.unwritten:
            gevent.sleep(RETRY_SECONDS)
            self.write()
        self._retry = None
        log.info("usage is on disk again")


def _unwritable() -> ApiError:
    return ApiError(503, "state_unavailable", "The appliance cannot record usage. Try again.")
