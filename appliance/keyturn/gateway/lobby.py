"""Connections that keep the gateway waiting. Anyone can open them, so they must not crowd out
others or fill the memory. None is turned away while there is room."""

import errno
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gevent

from keyturn.errors import ApiError
from keyturn.protocol.limits import GENERATION

MAX_WAITING = 2000  # half of all connections
GRACE_SECONDS = 5  # so that a crowd that arrives together is served in turn
MAX_HELD_BYTES = 256 << 20


class _TurnedAway(Exception):
    pass


@dataclass(eq=False, slots=True)
class Arrival:
    """A request that is not whole yet, or not begun."""

    since: float = field(default_factory=time.monotonic)
    size: int = 0


class Lobby:
    def __init__(self) -> None:
        self._waiting: dict[Arrival, Any] = {}  # their greenlets, the longest silent first
        self._held = 0

    def watching(self, socket_class: type[ssl.SSLSocket]) -> type[ssl.SSLSocket]:
        """Its sockets need a new `arrival` after each request."""

        def do_handshake(connection: Any) -> None:
            connection.arrival = Arrival()
            try:
                self._wait(connection.arrival, socket_class.do_handshake, connection)
            except _TurnedAway:
                raise OSError(errno.ECONNRESET, "turned away") from None

        def recv(connection: Any, *args: int) -> bytes:
            arrival = connection.arrival
            try:
                data = self._wait(arrival, socket_class.recv, connection, *args)
            except _TurnedAway:
                if not arrival.size:
                    return b""
                message = "The request came too slowly for a busy appliance. Try again."
                raise ApiError(408, "upload_too_slow", message) from None
            # Anything larger is passed on or dropped as it comes.
            arrival.size = min(arrival.size + len(data), GENERATION.size)
            return data

        methods = {"do_handshake": do_handshake, "recv": recv}
        return type(socket_class.__name__, (socket_class,), methods)

    def thin_out(self) -> None:
        """Every second. Those that have sent the least go first."""
        if (excess := len(self._waiting) - MAX_WAITING) > 0:
            overdue = [a for a in self._waiting if a.since < time.monotonic() - GRACE_SECONDS]
            for arrival in sorted(overdue, key=lambda each: each.size)[:excess]:
                _from_hub(self._turn_away, arrival)

    def _wait[Result](self, arrival: Arrival, read: Callable[..., Result], *args: Any) -> Result:
        self._waiting[arrival] = gevent.getcurrent()
        self._held += arrival.size
        if self._held > MAX_HELD_BYTES:
            _from_hub(self._free_memory)
        try:
            return read(*args)
        finally:
            del self._waiting[arrival]
            self._held -= arrival.size

    def _free_memory(self) -> None:
        while self._held > MAX_HELD_BYTES:
            self._turn_away(next(arrival for arrival in self._waiting if arrival.size))

    def _turn_away(self, arrival: Arrival) -> None:
        if arrival in self._waiting:
            self._waiting[arrival].throw(_TurnedAway)


def _from_hub(action: Callable[..., None], *args: Any) -> None:
    """Only the hub can interrupt a greenlet at once, while it is known to be waiting."""
    gevent.get_hub().loop.run_callback(action, *args)
