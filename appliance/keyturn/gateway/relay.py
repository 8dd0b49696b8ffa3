"""One generation's connection to the engine. Closing it is what stops the generation."""

import http.client
import json
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import gevent
from gevent.socket import wait_read

from keyturn.errors import engine_unavailable
from keyturn.gateway.metering import Meter
from keyturn.protocol.frames import GRANT, SIZE_FIELDS, Kind, frames_in
from keyturn.runtime import UnixConnection, passed_on
from keyturn_policies.limiter import Size

# Quotes inside JSON strings are escaped, so no generated text can match these.
_ERROR = re.compile(rb'^data: (\{"error":.*)', re.MULTILINE)
_FINISH = re.compile(rb'"finish_reason": ?"(\w*)')
_ABORTED = {b"abort", b"error"}
DONE = b"data: [DONE]\n\n"
_TCP_ESTABLISHED = b"\x01"


class Relay:
    def __init__(
        self, engine: Path, client: socket.socket, meter: Meter, recheck: Callable[[], None]
    ) -> None:
        """`recheck` raises once the caller may no longer be served."""
        self._connection, self._meter = UnixConnection(engine, timeout=None), meter
        self._socket, self._recheck = self._connection.sock, recheck
        self._watcher = gevent.spawn(_hang_up_with, client, self._socket, meter)

    def close(self) -> None:
        self._watcher.kill()
        self._connection.close()

    def whole(self, route: str, body: bytes, headers: Mapping[str, str]) -> bytes:
        reply = next(self._contents(route, body, headers))
        _finished_choices(reply)
        return reply

    def stream(
        self, route: str, body: bytes, headers: Mapping[str, str], choices: int
    ) -> Iterator[bytes]:
        """The events before `DONE`. Raises unless every choice comes to its end."""
        for event in self._contents(route, body, headers):
            if failure := _ERROR.search(event):
                raise passed_on(json.loads(failure[1])["error"], 503)
            choices -= _finished_choices(event)
            if event == DONE:
                break
            yield event
        if choices > 0:
            raise engine_unavailable()

    def _contents(self, route: str, body: bytes, headers: Mapping[str, str]) -> Iterator[bytes]:
        """Never ends but by an error. What it gives has been counted."""
        length = {"content-length": str(len(body) + GRANT.size)}
        response = self._connection.ask(route, body, {**headers, **length})
        with suppress(OSError, http.client.HTTPException):
            for kind, generated, content in frames_in(iter(response.read1, b"")):
                self._meter.generated = generated
                self._recheck()
                if kind in (Kind.EVENT, Kind.WHOLE):
                    yield content
                elif kind == Kind.SIZE:
                    grant = self._meter.admit(Size(*SIZE_FIELDS.unpack(content)))
                    self._socket.sendall(GRANT.pack(grant))
                elif kind == Kind.ERROR:
                    status, _, failure = content.partition(b" ")
                    raise passed_on(json.loads(failure)["error"], int(status))
        raise engine_unavailable()


def _finished_choices(content: bytes) -> int:
    reasons = _FINISH.findall(content)
    if not _ABORTED.isdisjoint(reasons):
        raise engine_unavailable()
    return len(reasons)


def _hang_up_with(client: socket.socket, engine: socket.socket, meter: Meter) -> None:
    """WSGI notices a lost client only when it writes, which may be minutes away."""
    with suppress(OSError):
        wait_read(client.fileno())
        # Under TLS, a goodbye and a pipelined request look alike. TCP's state tells them apart.
        while client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _TCP_ESTABLISHED:
            gevent.sleep(0.05)
    meter.abandoned = True
    with suppress(OSError):
        engine.shutdown(socket.SHUT_RDWR)
