"""HTTP clients for the `openai` package that talk only to an attested TLS key."""

import os
from collections.abc import Callable
from typing import Any

import anyio.to_thread
import httpx2

from keyturn.client.credential_store import find_credentials
from keyturn.client.http import appliance_url, key_changed
from keyturn.client.keeper import Keeper
from keyturn.client.pasted import unwrapped
from keyturn.client.pin import Pin
from keyturn.client.recovery import Recovery
from keyturn.client.verification import PolicySource, find_policy, read_once
from keyturn.errors import InputError
from keyturn.files import expand

TIMEOUT = httpx2.Timeout(600, connect=10)

File = str | os.PathLike[str]


def http_client(
    url: str,
    *,
    policy: File | None = None,
    credential: File | None = None,
    credential_file: File | None = None,
    **options: Any,
) -> httpx2.Client:
    """For `openai.OpenAI(base_url=url + "/v1", api_key=token, http_client=...)`.

    It verifies before its first request, whenever the appliance's TLS key changes, and daily.
    A refusal raises `AttestationRefused`. With a credential, as text or in a file, it also
    releases the key when a request needs that. Policy and credential default to the
    environment's. `options` go to `httpx2.Client`.
    """
    options = _client_options(url, options)
    transport = Transport(url, *_equipment(url, policy, credential, credential_file))
    return httpx2.Client(**options, transport=transport)


def async_http_client(
    url: str,
    *,
    policy: File | None = None,
    credential: File | None = None,
    credential_file: File | None = None,
    **options: Any,
) -> httpx2.AsyncClient:
    """The same, for `openai.AsyncOpenAI`."""
    options = _client_options(url, options)
    transport = AsyncTransport(url, *_equipment(url, policy, credential, credential_file))
    return httpx2.AsyncClient(**options, transport=transport)


def _client_options(url: str, options: dict[str, Any]) -> dict[str, Any]:
    if ways_round := options.keys() & {"transport", "mounts", "proxy", "verify"}:
        raise InputError(f"`{min(ways_round)}` would go round verification; use HTTPS_PROXY")
    return {"base_url": appliance_url(url), "timeout": TIMEOUT, **options}


def _equipment(
    url: str, policy: File | None, credential: File | None, file: File | None
) -> tuple[PolicySource, Recovery | None]:
    files = [each for each in (credential, file) if isinstance(each, os.PathLike)]
    stores = find_credentials(
        credential if isinstance(credential, str) else None,
        [*files, file] if isinstance(file, str) else files,
    )
    if policy is not None and not stores:
        return read_once(policy), None
    source = find_policy(None if policy is None else expand(policy).absolute())
    source()  # a mistake shows now, not at the first request
    return source, Recovery(stores, appliance_url(url), source) if stores else None


class Transport(httpx2.BaseTransport):
    def __init__(self, url: str, policy: PolicySource, recovery: Recovery | None = None) -> None:
        self.pin, self._recovery = Pin(url, policy, None, httpx2.Client), recovery

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        _trim_token(request)
        if not self._recovery:
            return self._send(request)
        sent, response = self._recovery.now(), self._send(request)
        if not (remedy := self._recovery.remedy(request, response, sent)):
            return response
        with self.pin.heeding_refusals():
            outcome = remedy(b"".join(response.iter_raw()))
        return outcome or self._send(request)

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        self.pin.check_destination(request)
        channel = self.pin.current() or self.pin.verify(None)
        try:
            return channel.client.send(request, stream=True)
        except httpx2.ConnectError as error:
            if not key_changed(error):
                raise
        return self.pin.verify(channel).client.send(request, stream=True)

    def close(self) -> None:
        if self._recovery:
            self._recovery.close()
        if self.pin.last:
            self.pin.last.client.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(
        self,
        url: str,
        policy: PolicySource,
        recovery: Recovery | None = None,
        keeper: Keeper | None = None,
    ) -> None:
        self.pin, self._recovery = Pin(url, policy, keeper, httpx2.AsyncClient), recovery

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        _trim_token(request)
        if not self._recovery:
            return await self._send(request)
        sent, response = self._recovery.now(), await self._send(request)
        if not (remedy := self._recovery.remedy(request, response, sent)):
            return response
        with self.pin.heeding_refusals():
            body = b"".join([chunk async for chunk in response.aiter_raw()])
            outcome = await _in_thread(remedy, body)
        return outcome or await self._send(request)

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        self.pin.check_destination(request)
        channel = self.pin.current() or await _in_thread(self.pin.verify, None)
        try:
            return await channel.client.send(request, stream=True)
        except httpx2.ConnectError as error:
            if not key_changed(error):
                raise
        channel = await _in_thread(self.pin.verify, channel)
        return await channel.client.send(request, stream=True)

    async def aclose(self) -> None:
        if self._recovery:
            self._recovery.close()
        if self.pin.last:
            await self.pin.last.client.aclose()


def _trim_token(request: httpx2.Request) -> None:
    """One read from a file ends in a newline, which httpx2 refuses in an error that quotes it."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme:
        request.headers["authorization"] = f"{scheme} {unwrapped(token)}".strip()


async def _in_thread[Argument, Result](
    call: Callable[[Argument], Result], argument: Argument
) -> Result:
    return await anyio.to_thread.run_sync(call, argument, abandon_on_cancel=True)
