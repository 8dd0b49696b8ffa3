"""The attester's Unix socket. The gateway posts its TLS certificate to `/statement` or to
`/evidence/CHALLENGE`; nothing else that it sends reaches a report."""

import json
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from typing import Any

from keyturn.attester.batching import Batcher
from keyturn.attester.witness import Witness
from keyturn.errors import ApiError
from keyturn_attestation.evidence import Hardware


class _Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 4096


def serve(path: Path, witness: Witness, hardware: Hardware) -> None:
    batcher = Batcher(witness.statement, hardware)

    def answer(route: str, tls_certificate: bytes) -> str:
        if route == "/statement":
            return witness.statement(tls_certificate)
        challenge = bytes.fromhex(route.removeprefix("/evidence/"))
        return batcher.answer(tls_certificate, challenge).model_dump_json()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            try:
                status, reply = 200, answer(self.path, body)
            except ApiError as error:
                status, reply = error.status, json.dumps(error.body())
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply.encode())

        def log_message(self, format: str, *args: Any) -> None:
            pass

    _Server(str(path), Handler).serve_forever()
