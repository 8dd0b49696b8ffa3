"""Throw-away tenants whose keys exist only in memory, for an operator's own measurements."""

import logging
import secrets
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx2

from keyturn.client import operator, tokens
from keyturn.client.http import appliance_url
from keyturn.client.keyfile import KeyFile, KeyStore
from keyturn.client.tenant import Tenant
from keyturn.client.transport import TIMEOUT, Transport
from keyturn.client.verification import read_once
from keyturn.client.visitor import make_visit
from keyturn.errors import ApiError, InputError, KeyturnError, Unreachable
from keyturn.protocol.accounts import MAX_NAMES
from keyturn.protocol.visit import Receipt
from keyturn_attestation.claims import Sharing
from keyturn_policies.plans import DEFAULT
from keyturn_policies.sharing import Level, is_sponsor

LIFETIME = 86_400  # of invites and tokens
VISITS_AT_ONCE = 4
MAX_DRAWS = 10**6


log = logging.getLogger("keyturn")


@dataclass(frozen=True, slots=True)
class Guest:
    name: str
    key_file: KeyFile
    token: str = field(repr=False)

    def token_for(self, user: str | None = None) -> str:
        return self.token if user is None else _token(self.key_file, user)


class _InMemory(KeyStore):
    def __init__(self, name: str, key_file: KeyFile) -> None:
        self.name, self._key_file = name, key_file

    def read(self) -> KeyFile:
        return self._key_file

    def update(self, change: Callable[[KeyFile], KeyFile]) -> KeyFile:
        self._key_file = change(self._key_file)
        return self._key_file


class Crowd:
    """Invites with the home's `operator.key`. One attestation serves all visits.

    Guests are named `NAME-` and random digits. Leaving its `with` erases and removes them all.
    """

    def __init__(self, url: str, policy: Path, name: str = "probe", plan: str = DEFAULT) -> None:
        self.url, self._policy, self._name, self._plan = appliance_url(url), policy, name, plan
        self._stores: dict[str, KeyStore] = {}
        with ExitStack() as opened:
            self._console = opened.enter_context(operator.Console(self.url, policy))
            self.statement = self._console.statement
            if plan.lower() not in (plans := {DEFAULT, *self._console.plans()}):
                raise InputError(f"this appliance's plans are: {', '.join(sorted(plans))}")
            transport = Transport(self.url, read_once(policy))
            self.http = httpx2.Client(base_url=self.url, timeout=TIMEOUT, transport=transport)
            opened.enter_context(self.http)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._opened:
            try:
                self._leave()
            except KeyturnError as error:  # it must not hide the results, or the first error
                advice = f"`keyturn operator remove` clears what is left of {self._name}-*"
                log.warning("could not clean up: %r. %s", str(error), advice)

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
        name = f"{self._name}-{key_file.tenant_id[:16]}"
        invite = operator.invite(name, self._plan, LIFETIME)
        self._stores[name] = _InMemory(name, key_file)  # first, since the answer may be lost
        self._visit(key_file, invite)
        return Guest(name, key_file, _token(key_file, None))

    def as_tenant(self, guest: Guest) -> Tenant:
        """For what changes its record."""
        tenant = Tenant(guest.name, self.url, self._policy)
        tenant.store = self._stores[guest.name]
        return self._opened.enter_context(closing(tenant))

    def _leave(self) -> None:
        # A guest may never have got in, or a restart may have dropped every key. Removal follows.
        def erase(store: KeyStore) -> None:
            with suppress(ApiError):
                self._visit(store.update(KeyFile.erased), None)

        with suppress(Unreachable):
            _for_each(erase, self._stores.values())
        with operator.Console(self.url, self._policy) as console:  # afresh, in case of a restart
            names = [tenant.name for tenant in console.tenants() if tenant.name in self._stores]
            for start in range(0, len(names), MAX_NAMES):
                console.remove(names[start : start + MAX_NAMES])

    def _visit(self, key_file: KeyFile, invite: str | None) -> None:
        line = self._console.line
        visit = make_visit(key_file, line.attested, invite is not None, invite, time.time())
        line.ask("/v1/tenant", Receipt, visit)


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """So that a crowd also leaves when the command is terminated, or loses its terminal."""
    with ExitStack() as restore:
        for stop in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
                before = signal.signal(stop, signal.default_int_handler)
                restore.callback(signal.signal, stop, before)
        yield


def _token(key_file: KeyFile, user: str | None) -> str:
    return tokens.issue(key_file, user, LIFETIME).sign(key_file.identity)


def ground_seed(q: float, sponsor: bool) -> bytes:
    for _ in range(MAX_DRAWS):
        if is_sponsor(seed := secrets.token_bytes(32), q) == sponsor:
            return seed
    raise KeyturnError(f"at q = {q:g}, the sponsor coin fell the same way for {MAX_DRAWS:,} seeds")


def _for_each[Item, Result](
    action: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """After an error or Ctrl-C, those under way finish and the rest never start."""
    with ThreadPoolExecutor(VISITS_AT_ONCE) as pool:
        return list(pool.map(action, items))
