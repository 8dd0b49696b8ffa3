"""Throw-away tenants whose keys exist only in memory, for an operator's own measurements."""

import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import httpx2

from keyturn.client import operator, tokens
from keyturn.client.http import appliance_url, key_changed
from keyturn.client.keyfile import KeyFile
from keyturn.client.line import Line
from keyturn.client.tenant import make_visit
from keyturn.client.transport import TIMEOUT, Transport
from keyturn.client.verification import read_once
from keyturn.errors import ApiError, KeyturnError, Unreachable
from keyturn.protocol.visit import Receipt
from keyturn_attestation.claims import Sharing
from keyturn_policies.sharing import Level, is_sponsor

PLAN = "default"
LIFETIME = 86_400  # of invites and tokens
VISITS_AT_ONCE = 4
MAX_DRAWS = 10**6

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Guest:
    key_file: KeyFile
    token: str = field(repr=False)


class Crowd:
    """Invites with the home's `operator.key`. One attestation serves all visits.

    Leaving its `with` erases every guest. Their names, `NAME-` and random digits, stay registered.
    """

    def __init__(self, url: str, policy: Path, name: str = "probe") -> None:
        self.url, self._policy, self._name = appliance_url(url), policy, name
        source = read_once(policy)
        self._line = Line(self.url, source)
        self.statement = self._line.attested.statement
        self.http = httpx2.Client(
            base_url=self.url, timeout=TIMEOUT, transport=Transport(self.url, source)
        )
        self._key_files: list[KeyFile] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self.http), closing(self._line):
            _for_each(self._erase, self._key_files)

    def join(
        self,
        count: int,
        level: Level = "private",
        *,
        q: float | None = None,
        sponsor: bool | None = None,
    ) -> list[Guest]:
        """They accept the statement's terms, or a lower `q`.

        `sponsor` grinds each seed until its coin falls that way. Without it, seeds are honest.
        """
        terms = self.statement.sharing
        accepted = terms if q is None else terms.model_copy(update={"pool_q": min(q, terms.pool_q)})
        return _for_each(lambda _: self._join(level, accepted, sponsor), range(count))

    def _join(self, level: Level, accepted: Sharing, sponsor: bool | None) -> Guest:
        key_file = KeyFile.generate(self.url, self._policy)
        key_file = key_file.with_record(key_file.current_record.choosing(level, accepted))
        if sponsor is not None:
            seed = ground_seed(accepted.pool_q, sponsor)
            keys = key_file.keys.model_copy(update={"sharing_seed": seed})
            key_file = key_file.model_copy(update={"keys": keys})
        invite = operator.invite(f"{self._name}-{key_file.tenant_id[:16]}", PLAN, LIFETIME)
        self._key_files.append(key_file)  # first, since the answer may be lost
        self._visit(key_file, invite)
        return Guest(key_file, tokens.issue(key_file, None, LIFETIME).sign(key_file.identity))

    def _erase(self, key_file: KeyFile) -> None:
        try:
            self._visit(key_file.erased(), None)
        except ApiError as error:
            # It never got in, or a restart has dropped every key.
            if error.code not in ("not_onboarded", "stale_statement"):
                raise
        except Unreachable as error:
            if not key_changed(error):
                raise

    def _visit(self, key_file: KeyFile, invite: str | None) -> None:
        visit = make_visit(key_file, self._line.attested, invite is not None, invite, time.time())
        self._line.ask("/v1/tenant", Receipt, visit)


def ground_seed(q: float, sponsor: bool) -> bytes:
    for _ in range(MAX_DRAWS):
        if is_sponsor(seed := secrets.token_bytes(32), q) == sponsor:
            return seed
    raise KeyturnError(f"at q = {q:g}, the sponsor coin fell the same way for {MAX_DRAWS:,} seeds")


def _for_each(action: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """After an error or Ctrl-C, those under way finish and the rest never start."""
    with ThreadPoolExecutor(VISITS_AT_ONCE) as pool:
        return list(pool.map(action, items))
