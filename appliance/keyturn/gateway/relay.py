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

from keyturn.errors import ApiError, engine_unavailable, key_withdrawn
from keyturn.runtime import UnixConnection, passed_on

# Quotes inside JSON strings are escaped, so no generated text can match these.
_ERROR = re.compile(rb'^data: (\{"error":.*)', re.MULTILINE)
_ABORTED = re.compile(rb'"finish_reason": ?"(?:abort|error)"')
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
        if _ABORTED.search(reply):
            raise engine_unavailable()
        return reply

    def stream(
        self, route: str, body: bytes, headers: Mapping[str, str], recheck: Callable[[], None]
    ) -> Iterator[bytes]:
        """Raises if there is no first event. A later failure, or `recheck`'s, ends the stream."""
        events = _events(self._connection.ask(route, body, headers), recheck)
        # vLLM checks some of a request only after it has sent its 200.
        return _ending_in_error(next(events), events)


def _events(response: http.client.HTTPResponse, recheck: Callable[[], None]) -> Iterator[bytes]:
    pending, finished = b"", False
    with suppress(OSError, http.client.HTTPException):
        while data := response.read1(1 << 16):
            events, end, pending = (pending + data).rpartition(b"\n\n")
            if not (events := events + end):
                continue
            recheck()
            if failure := _ERROR.search(events):
                raise passed_on(json.loads(failure[1])["error"], 503)
            finished = finished or bool(_FINISHED.search(events))
            done = events.endswith(_DONE)
            if _ABORTED.search(events) or (done and not finished):
                break
            yield events
            if done:
                return
    raise engine_unavailable()


def _ending_in_error(first: bytes, others: Iterator[bytes]) -> Iterator[bytes]:
    yield first
    try:
        yield from others
    except ApiError as error:
        # With part of the answer sent, it is too late to begin again under the newer record.
        yield (key_withdrawn() if error.code == "stale_record" else error).event()


def _hang_up_with(client: socket.socket, engine: socket.socket) -> None:
    """WSGI notices a lost client only when it writes, which may be minutes away."""
    with suppress(OSError):
        wait_read(client.fileno())
        # Under TLS, a goodbye and a pipelined request look alike. TCP's state tells them apart.
        while client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _TCP_ESTABLISHED:
            gevent.sleep(0.05)
    with suppress(OSError):
        engine.shutdown(socket.SHUT_RDWR)
