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

from keyturn.errors import ApiError, engine_unavailable
from keyturn.runtime import UnixConnection

# Quotes inside JSON strings are escaped, so no generated text can match these.
_FAILED = re.compile(rb'^data: \{"error"|"finish_reason": ?"(?:abort|error)"', re.MULTILINE)
_FINISHED = re.compile(rb'"finish_reason": ?"')
_DONE = b"data: [DONE]\n\n"
_TCP_ESTABLISHED = b"\x01"


class Relay:
    def __init__(self, engine: Path, client: socket.socket) -> None:
        self._connection = UnixConnection(engine, timeout=None)
        self._watcher = gevent.spawn(_hang_up_with, client, self._connection.sock)

    def close(self) -> None:
        self._watcher.kill()
        self._connection.close()

    def whole(self, route: str, body: bytes, headers: Mapping[str, str]) -> bytes:
        reply = self._connection.fetch(route, body, headers)
        if _FAILED.search(reply):
            raise engine_unavailable()
        return reply

    def stream(
        self, route: str, body: bytes, headers: Mapping[str, str], recheck: Callable[[], None]
    ) -> Iterator[bytes]:
        """Raises if the engine refuses. A later failure, or `recheck`'s, becomes an error event."""
        return _events(self._connection.ask(route, body, headers), recheck)


def _events(response: http.client.HTTPResponse, recheck: Callable[[], None]) -> Iterator[bytes]:
    pending, finished, failure = b"", False, engine_unavailable()
    try:
        while data := response.read1(1 << 16):
            events, end, pending = (pending + data).rpartition(b"\n\n")
            events += end
            recheck()
            finished = finished or bool(_FINISHED.search(events))
            done = events.endswith(_DONE)
            # The engine's own error is not passed on: it may quote another tenant's request.
            if _FAILED.search(events) or (done and not finished):
                break
            yield events
            if done:
                return
    except ApiError as error:
        failure = error
    except (OSError, http.client.HTTPException):
        pass
    yield b"data: " + json.dumps(failure.body()).encode() + b"\n\n"


def _hang_up_with(client: socket.socket, engine: socket.socket) -> None:
    """WSGI notices a lost client only when it writes, which may be minutes away."""
    with suppress(OSError):
        wait_read(client.fileno())
        # Under TLS, a goodbye and a pipelined request look alike. TCP's state tells them apart.
        while client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _TCP_ESTABLISHED:
            gevent.sleep(0.05)
    with suppress(OSError):
        engine.shutdown(socket.SHUT_RDWR)
