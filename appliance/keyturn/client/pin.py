"""Long-lived connections to the one TLS key that was verified last."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import httpx2

from keyturn.client.http import appliance_url, connect, pinned_context
from keyturn.client.keeper import Keeper
from keyturn.client.verification import Attested, PolicySource, attest
from keyturn.errors import ApiError, AttestationRefused, InputError, Unreachable

# Idle connections are dropped well before the gateway drops them, so that the two never race.
LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100, keepalive_expiry=30)


@dataclass(frozen=True)
class Channel[Client: (httpx2.Client, httpx2.AsyncClient)]:
    attested: Attested
    client: Client


class Pin[Client: (httpx2.Client, httpx2.AsyncClient)]:
    def __init__(
        self,
        url: str,
        policy: PolicySource,
        keeper: Keeper | None,
        kind: type[Client],
    ) -> None:
        self.url, self._policy, self._keeper = appliance_url(url), policy, keeper
        self._origin = _origin(httpx2.URL(self.url))
        self._kind: type[Client] = kind
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self.last: Channel[Client] | None = None

    def check_destination(self, request: httpx2.Request) -> None:
        if _origin(request.url) != self._origin:
            raise InputError(f"this client talks only to {self.url}; check `base_url`")

    def current(self) -> Channel[Client] | None:
        """The last channel, unless its verdict is a day old or the policy has changed."""
        last = self.last
        return last if last and last.attested.holds(self._policy()) else None

    def verify(self, stale: Channel[Client] | None) -> Channel[Client]:
        """Verify afresh. Requests that wait for one attempt share its outcome, good or bad."""
        earlier_failure = self._failure
        with self._lock:
            if (channel := self.current()) and channel is not stale:
                return channel
            if self._failure and self._failure is not earlier_failure:
                raise self._failure
            try:
                self.last = self._open()
            except (httpx2.ConnectError, AttestationRefused) as error:
                self._failure = error
                raise
            return self.last

    @contextmanager
    def heeding_refusals(self) -> Iterator[None]:
        """Evidence that is refused elsewhere ends this verdict too."""
        try:
            yield
        except AttestationRefused:
            if last := self.last:
                self.last = Channel(replace(last.attested, time=-math.inf), last.client)
            raise

    def _open(self) -> Channel[Client]:
        try:
            attested = attest(self.url, self._policy, self._keeper)
        except (Unreachable, ApiError) as error:
            raise httpx2.ConnectError(str(error)) from error  # which `openai` tries again
        certificate = attested.statement.tls_certificate
        if self.last and self.last.attested.statement.tls_certificate == certificate:
            return Channel(attested, self.last.client)
        # The old client is not closed: streams from a draining gateway may still use it.
        client = connect(self._kind, verify=pinned_context(certificate), limits=LIMITS)
        return Channel(attested, client)


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port
