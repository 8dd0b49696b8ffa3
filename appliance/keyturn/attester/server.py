"""The attester's Unix socket. The gateway posts its TLS certificate to `/statement` or to
`/evidence/MERKLE_ROOT`; nothing else that it sends reaches a report."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from typing import Any

from keyturn.attester.witness import Witness
from keyturn.errors import ApiError
from keyturn.runtime import announce_ready
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.evidence import Hardware, SignedManifest, collect

log = logging.getLogger("keyturn")


class _Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 4096


class Attester:
    def __init__(
        self, witness: Witness, hardware: Hardware, release: SignedManifest | None
    ) -> None:
        self._witness, self._hardware, self._release = witness, hardware, release
        self._hardware_lock = threading.Lock()
        self._last_failure = ""

    def answer(self, route: str, tls_certificate: bytes) -> str:
        try:
            statement = self._witness.statement(tls_certificate, self._hardware.gpu_mode())
            if route == "/statement":
                return statement
            root = bytes.fromhex(route.removeprefix("/evidence/"))
            with self._hardware_lock:
                evidence = collect(self._hardware, statement, root, self._release)
        except CollectionFailed as error:
            if str(error) != self._last_failure:  # anyone can ask, and must not fill the log
                log.error("no evidence: %s", error)
            self._last_failure = str(error)
            message = "The appliance cannot collect evidence now. Its log says why."
            raise ApiError(503, "evidence_unavailable", message) from None
        self._last_failure = ""
        return evidence.model_dump_json()


def serve(path: Path, attester: Attester) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            try:
                status, reply = 200, attester.answer(self.path, body)
            except ApiError as error:
                status, reply = error.status, json.dumps(error.body())
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply.encode())

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = _Server(str(path), Handler)
    announce_ready()
    server.serve_forever()
