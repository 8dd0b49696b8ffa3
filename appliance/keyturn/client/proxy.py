"""`keyturn proxy`: plain HTTP for any OpenAI client, passed on over the attested channel."""

import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import anyio
import httpx2
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from keyturn import logs
from keyturn.client.credential_store import CredentialStore
from keyturn.client.http import appliance_url
from keyturn.client.keeper import Keeper
from keyturn.client.recovery import Recovery
from keyturn.client.transport import AsyncTransport
from keyturn.client.verification import find_policy
from keyturn.errors import ApiError, AttestationRefused, InputError
from keyturn.protocol import limits

REQUEST_HEADERS = ("authorization", "content-type", "accept")
CONNECTION_HEADERS = ("connection", "transfer-encoding", "keep-alive", "date", "server")
# No limit on reading: the caller knows how long it will wait, and hangs up.
TIMEOUT = httpx2.Timeout(None, connect=10)

log = logging.getLogger("keyturn")


class Proxy:
    """An ASGI application."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport
        self._url = httpx2.URL(transport.pin.url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            upstream = await self._forward(Request(scope, receive))
        except ClientDisconnect:
            return
        except ApiError as error:
            await JSONResponse(error.body(), error.status)(scope, receive, send)
            return
        try:
            await _reply(upstream)(scope, receive, send)
        finally:
            with anyio.CancelScope(shield=True):
                await upstream.aclose()

    async def _forward(self, request: Request) -> httpx2.Response:
        if not (path := request.scope["raw_path"]).startswith(b"/"):
            raise ApiError(400, "invalid_request", "Use this as the base URL, not as HTTP_PROXY.")
        if query := request.scope["query_string"]:
            path += b"?" + query
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.GENERATION.size:
                raise limits.GENERATION.refusal()
        outgoing = httpx2.Request(
            request.method,
            self._url.copy_with(raw_path=path),
            headers=[pair for pair in request.headers.raw if pair[0].decode() in REQUEST_HEADERS],
            content=bytes(body),
            extensions={"timeout": TIMEOUT.as_dict()},
        )

        async def cancel_on_disconnect() -> None:
            await request.receive()  # the body is read, so only that can come
            waiting.cancel_scope.cancel()

        outcome: httpx2.Response | Exception = ClientDisconnect()
        async with anyio.create_task_group() as waiting:
            waiting.start_soon(cancel_on_disconnect)
            try:
                outcome = await self._transport.handle_async_request(outgoing)
            except (AttestationRefused, InputError) as refusal:  # the policy may be unreadable
                log.warning("%r", str(refusal))
                outcome = ApiError(502, "attestation_refused", f"Nothing was sent: {refusal}")
            except httpx2.TransportError:
                outcome = _unreachable()
            waiting.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _reply(upstream: httpx2.Response) -> Response:
    async def chunks() -> AsyncIterator[bytes]:
        try:
            async for chunk in upstream.aiter_raw():
                yield chunk
        except httpx2.TransportError:
            if not upstream.headers["content-type"].startswith("text/event-stream"):
                raise
            yield b"\n\n" + _unreachable().event()

    headers = {k: v for k, v in upstream.headers.items() if k not in CONNECTION_HEADERS}
    return StreamingResponse(chunks(), upstream.status_code, headers)


def _unreachable() -> ApiError:
    return ApiError(503, "engine_unavailable", "The proxy cannot reach the appliance. Try again.")


def serve(
    url: str,
    policy: Path | None,
    credentials: Sequence[CredentialStore],
    keeper: Keeper | None,
    host: str,
    port: int,
) -> None:
    url, source = appliance_url(url), find_policy(policy)
    source()  # a mistyped policy ends the command at once, as a refusal does
    recovery = Recovery(credentials, url, source, keeper) if credentials else None
    transport = AsyncTransport(url, source, recovery, keeper)
    try:
        transport.pin.verify(None)
    except httpx2.ConnectError as error:
        log.warning("%r; each request will try again", str(error))
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    local = httpx2.URL(scheme="http", host=host, port=listener.getsockname()[1], path="/v1")
    log.info("the base URL is %s; send a token as the API key", local)
    config = uvicorn.Config(
        Proxy(transport),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=30,
    )
    logs.withhold_content("proxy")
    # uvicorn raises the signal again once it has drained, and this is a clean stop.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(config).run([listener])
