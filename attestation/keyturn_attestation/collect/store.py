"""Pieces of collateral, in memory and in a folder. Each is verified wherever it comes from."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import httpx2
from cryptography import x509

from keyturn_attestation.collect.services import MAX_ANSWER_BYTES, Backoff, Request, Services
from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.verify import crl
from keyturn_attestation.verify.certificates import moment, parsing, verify_period

REFRESHES_IN_A_LIFETIME = 24  # hourly for OCSP, which leaves 23 hours to outlast an outage
SHORTEST_REFRESH_SECONDS, LONGEST_REFRESH_SECONDS = 300, 86_400

log = logging.getLogger("keyturn")


class Period(NamedTuple):
    start: datetime
    end: datetime


@dataclass(frozen=True)
class Item:
    """`verify` raises InvalidEvidence unless the vendor signed this very item, and it is current.

    It passes bad news, such as a revocation, since tenants must hear it.
    """

    name: str
    request: Request
    verify: Callable[[bytes, datetime], Period]
    extract: Callable[[httpx2.Response], bytes] = lambda answer: answer.content


@dataclass
class _Copy:
    data: bytes = b""
    period: Period | None = None  # None while there is no current copy
    due: float = 0.0
    backoff: Backoff = field(default_factory=lambda: Backoff(30, 1800))

    def take(self, item: Item, data: bytes, fetched: float) -> None:
        period = item.verify(data, now())
        if self.period and period.start < self.period.start:  # a replay could undo a revocation
            raise InvalidEvidence("it is older than the one in use")
        wait = (period.end.timestamp() - time.time()) / REFRESHES_IN_A_LIFETIME
        self.data, self.period = data, period
        self.due = fetched + min(max(wait, SHORTEST_REFRESH_SECONDS), LONGEST_REFRESH_SECONDS)


class Store:
    """With no `services`, it only reads the folder. For one thread at a time."""

    def __init__(self, folder: Path, services: Services | None) -> None:
        self._folder, self._services = folder, services
        self._copies: dict[str, _Copy] = defaultdict(_Copy)
        self.troubles: dict[str, str] = {}  # by item: why an older copy is still in use

    def has(self, item: Item) -> bool:
        return self._copies[item.name].period is not None or os.access(self._path(item), os.R_OK)

    def get(self, item: Item) -> bytes:
        copy = self._copies[item.name]
        try:
            copy.period = item.verify(copy.data, now()) if copy.period else None
        except InvalidEvidence:
            copy.period = None
        trouble = self._read(item, copy)
        if self._services:
            trouble = self._fetch(item, copy, self._services)
        if copy.period is None:
            raise CollectionFailed(trouble)
        if trouble and trouble != self.troubles.get(item.name):
            log.warning(
                "keeping %s, good until %s: %s", item.name, moment(copy.period.end), trouble
            )
        self.troubles[item.name] = trouble
        return copy.data

    def get_all(self, items: Iterable[Item]) -> list[bytes]:
        """Goes on after a failure, to name all that is lacking."""
        found, failures = [], []
        for item in items:
            try:
                found.append(self.get(item))
            except CollectionFailed as error:
                failures.append(str(error))
        if failures:
            raise CollectionFailed("; ".join(dict.fromkeys(failures)))
        return found

    def _path(self, item: Item) -> Path:
        return self._folder / item.name

    def _read(self, item: Item, copy: _Copy) -> str:
        """Returns what was wrong, if anything was."""
        path = self._path(item)
        try:
            if not path.is_file():  # opening a pipe would block
                return f"{path} is missing"
            with path.open("rb") as file:
                data = file.read(MAX_ANSWER_BYTES + 1)
            if len(data) > MAX_ANSWER_BYTES:
                return f"{path} is larger than {MAX_ANSWER_BYTES >> 10} KiB"
            if copy.period is None or data != copy.data:
                copy.take(item, data, min(path.stat().st_mtime, time.time()))
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
        except InvalidEvidence as error:
            return f"{path} is of no use: {error}"
        return ""

    def _fetch(self, item: Item, copy: _Copy, services: Services) -> str:
        if copy.backoff.remaining or (copy.period and time.time() < copy.due):
            return copy.backoff.cause
        try:
            answer = services.ask(item.request, patient=copy.period is None)
            with parsing("the answer"):
                data = item.extract(answer)
            copy.take(item, data, time.time())
            save(self._path(item), data)
        except InvalidEvidence as error:
            copy.backoff.fail(f"{item.request.service} gave no usable {item.name}: {error}")
        except CollectionFailed as error:
            copy.backoff.fail(str(error))
        else:
            copy.backoff = _Copy().backoff
        return copy.backoff.cause


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def save(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise CollectionFailed(f"cannot write {path}: {error.strerror}") from None


def period_of(chain: Iterable[x509.Certificate]) -> Period:
    starts, ends = zip(
        *((link.not_valid_before_utc, link.not_valid_after_utc) for link in chain), strict=True
    )
    return Period(max(starts), min(ends))


def current(subject: str, start: datetime, end: datetime | None, at: datetime) -> Period:
    verify_period(subject, start, end, at)
    assert end is not None
    return Period(start, end)


def crl_period(der: bytes, issuer: x509.Certificate, at: datetime) -> Period:
    found = crl.verify(der, issuer, [], at)
    return current("the CRL", found.last_update_utc, found.next_update_utc, at)
