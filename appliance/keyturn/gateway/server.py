"""gunicorn with one gevent worker, on the attested TLS key."""

import json
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

import gevent
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.workers.base_async import AsyncWorker
from gunicorn.workers.ggevent import GeventWorker

from keyturn import logs
from keyturn.errors import ApiError, KeyturnError
from keyturn.gateway.lobby import Arrival, Lobby
from keyturn.gateway.tls import TlsIdentity
from keyturn.runtime import Runtime

STALL_SECONDS = 90
KEEPALIVE_SECONDS = 75
DRAIN_SECONDS = 30
MAX_CONNECTIONS = 4000


class Gateway(BaseApplication):
    def __init__(self, runtime: Runtime, listener: int, state_folder: Path) -> None:
        self._runtime, self._listener, self._state_folder = runtime, listener, state_folder
        self._tls = TlsIdentity()
        super().__init__()

    def load_config(self) -> None:
        options = {
            "bind": f"fd://{self._listener}",
            "workers": 1,
            "worker_class": Worker,
            "worker_connections": MAX_CONNECTIONS,
            "keepalive": KEEPALIVE_SECONDS,
            "graceful_timeout": DRAIN_SECONDS,
            "certfile": self._tls.file,
            "ssl_context": lambda config, default: self._tls.context,
            "forwarded_allow_ips": "",
            "control_socket_disable": True,
            "loglevel": "warning",
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        # Imported in the worker, after gevent has patched the standard library.
        from keyturn.gateway.app import create_app
        from keyturn.gateway.state import State
        from keyturn.gateway.web import once_state_opens

        @cache
        def opened() -> Any:
            return create_app(self._runtime, self._tls.certificate, State(self._state_folder))

        try:
            app = opened()
        except KeyturnError as error:
            print(f"gateway: {error}", file=sys.stderr)
            if not self._runtime.gateway_ready.exists():
                sys.exit(Arbiter.APP_LOAD_ERROR)
            app = once_state_opens(opened)  # were it to keep restarting, callers would hang
        logs.withhold_content("gateway")
        self._runtime.gateway_ready.touch()
        return app


class Worker(GeventWorker):
    """gunicorn's worker would wait for ever on a stalled peer, and at a stop on idle ones."""

    def init_process(self) -> None:
        # The handler that it inherits would swallow a stop, until gevent has been set up.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._lobby = Lobby()
        super().init_process()

    def run(self) -> None:
        self._idle: dict[Any, Any] = {}
        context = self.cfg.ssl_context(self.cfg, None)
        context.sslsocket_class = self._lobby.watching(context.sslsocket_class)
        socket.setdefaulttimeout(STALL_SECONDS)
        super().run()

    def handle(self, listener: Any, client: socket.socket, addr: Any) -> None:
        AsyncWorker.handle(self, listener, client, addr)  # the parent would clear the timeout

    def handle_request(self, listener_name: Any, req: Any, client: Any, addr: Any) -> None:
        super().handle_request(listener_name, req, client, addr)
        client.arrival = Arrival()

    def handle_error(self, req: Any, client: socket.socket, addr: Any, exc: Exception) -> None:
        """For what is not even HTTP. gunicorn would answer in HTML, and log the request's text."""
        message = "The request is malformed, or a header too long."
        refusal = exc if isinstance(exc, ApiError) else ApiError(400, "invalid_request", message)
        status = f"{refusal.status} {HTTPStatus(refusal.status).phrase}"
        body = json.dumps(refusal.body())
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        with suppress(OSError):
            client.sendall(f"HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}".encode())

    @contextmanager
    def timeout_ctx(self) -> Iterator[None]:
        with super().timeout_ctx() as self._idle[gevent.getcurrent()]:
            try:
                yield
            finally:
                del self._idle[gevent.getcurrent()]

    def notify(self) -> None:
        super().notify()
        self._lobby.thin_out()
        if not self.alive:
            gevent.get_hub().loop.run_callback(self._close_idle)

    def _close_idle(self) -> None:
        """From the hub, or a request could begin in between, and be refused as malformed."""
        for connection, timeout in list(self._idle.items()):
            connection.throw(timeout)
