"""HTTP clients for the `openai` package that talk only to an attested TLS key."""

import os
import threading
from dataclasses import dataclass
from typing import Any, Generic

import anyio.to_thread
import httpx2

from keyturn.client.http import Client, appliance_url, connect, key_changed, pinned_context
from keyturn.client.keeper import Keeper
from keyturn.client.verification import Attested, PolicySource, attest, read_once
from keyturn.errors import ApiError, AttestationRefused, InputError, Unreachable

TIMEOUT = httpx2.Timeout(600, connect=10)
# Idle connections are dropped well before the gateway drops them, so that the two never race.
LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100, keepalive_expiry=30)


def http_client(url: str, *, policy: str | os.PathLike[str], **options: Any) -> httpx2.Client:
    """For `openai.OpenAI(base_url=url + "/v1", api_key=token, http_client=...)`.

    It verifies before its first request, whenever the appliance's TLS key changes, and daily.
    A refusal raises `AttestationRefused`. `options` go to `httpx2.Client`.
    """
    transport = Transport(url, read_once(policy))
    return httpx2.Client(**_client_options(transport.pin.url, transport, options))


def async_http_client(
    url: str, *, policy: str | os.PathLike[str], **options: Any
) -> httpx2.AsyncClient:
    """The same, for `openai.AsyncOpenAI`."""
    transport = AsyncTransport(url, read_once(policy))
    return httpx2.AsyncClient(**_client_options(transport.pin.url, transport, options))


def _client_options(url: str, transport: object, options: dict[str, Any]) -> dict[str, Any]:
    if ways_round := options.keys() & {"transport", "mounts", "proxy", "verify"}:
        raise InputError(f"`{min(ways_round)}` would go round verification; use HTTPS_PROXY")
    return {"base_url": url, "timeout": TIMEOUT, **options, "transport": transport}


@dataclass(frozen=True)
class Channel(Generic[Client]):
    attested: Attested
    client: Client


class _Pin(Generic[Client]):
    """The connections to the key that was verified last."""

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


class Transport(httpx2.BaseTransport):
    def __init__(self, url: str, policy: PolicySource) -> None:
        self.pin = _Pin(url, policy, None, httpx2.Client)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        self.pin.check_destination(request)
        channel = self.pin.current() or self.pin.verify(None)
        try:
            return channel.client.send(request, stream=True)
        except httpx2.ConnectError as error:
            if not key_changed(error):
                raise
        return self.pin.verify(channel).client.send(request, stream=True)

    def close(self) -> None:
        if self.pin.last:
            self.pin.last.client.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, url: str, policy: PolicySource, keeper: Keeper | None = None) -> None:
        self.pin = _Pin(url, policy, keeper, httpx2.AsyncClient)

    async def verify(
        self, stale: Channel[httpx2.AsyncClient] | None = None
    ) -> Channel[httpx2.AsyncClient]:
        return await anyio.to_thread.run_sync(self.pin.verify, stale, abandon_on_cancel=True)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        self.pin.check_destination(request)
        channel = self.pin.current() or await self.verify()
        try:
            return await channel.client.send(request, stream=True)
        except httpx2.ConnectError as error:
            if not key_changed(error):
                raise
        return await (await self.verify(channel)).client.send(request, stream=True)

    async def aclose(self) -> None:
        if self.pin.last:
            await self.pin.last.client.aclose()
