"""What all connections to an appliance share."""

import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import httpx2
from pydantic import BaseModel, ValidationError

from keyturn.errors import ApiError, InputError, Unreachable

TIMEOUT = httpx2.Timeout(60, connect=10)


def appliance_url(text: str) -> str:
    """`https://HOST[:PORT]`, from that or from the OpenAI base URL."""
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    plain = url.path.rstrip("/") in ("", "/v1") and not (url.userinfo or url.query)
    if url.scheme != "https" or not url.host or not plain or (url.port or 0) > 65535:
        raise InputError("an appliance's URL has the form https://HOST or https://HOST:PORT")
    return f"https://{url.netloc.decode()}".removesuffix(":443")


def pinned_context(certificate: bytes) -> ssl.SSLContext:
    """Trusts this one certificate, so a handshake with another key fails before a byte is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # evidence vouches for the key, and names mean nothing
    context.load_verify_locations(cadata=certificate)
    return context


def connect[Client: (httpx2.Client, httpx2.AsyncClient)](
    kind: type[Client], **options: Any
) -> Client:
    """A client that honours HTTPS_PROXY."""
    try:
        return kind(**options)
    except ValueError, ImportError, httpx2.InvalidURL:
        raise InputError("a proxy variable, such as HTTPS_PROXY, is not http://HOST:PORT") from None


def key_changed(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except httpx2.TransportError as error:
        raise Unreachable(f"cannot reach {url}: {str(error) or type(error).__name__}") from error


@contextmanager
def deadline(seconds: float) -> Iterator[Callable[[str, dict[str, Any]], None]]:
    """A request's `trace`, which cuts its connection when time is up.

    httpx2's own timeouts are for each read, and a server that drips bytes never meets them.
    """

    def cut(connection: socket.socket) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            connection = details["return_value"].get_extra_info("socket").dup()  # TLS takes it over
            timer = threading.Timer(seconds, cut, [cleanup.enter_context(connection)])
            timer.daemon = True
            cleanup.callback(timer.cancel)
            timer.start()

    end = time.monotonic() + seconds
    with ExitStack() as cleanup:
        try:
            yield trace
        except httpx2.TransportError:
            if time.monotonic() < end:
                raise
            raise httpx2.ReadTimeout(f"no whole answer in {seconds:g} s") from None


class _Error(BaseModel):
    message: str
    code: str
    record: str | None = None


class _ErrorBody(BaseModel):
    error: _Error


def api_error(status: int, body: bytes) -> ApiError:
    try:
        error = _ErrorBody.model_validate_json(body).error
    except ValidationError:
        return ApiError(502, "not_an_appliance", f"The server answered HTTP {status}.")
    return ApiError(status, error.code, error.message[:500], record=error.record)
