"""A loopback server that hands out the evidence it is told to, and records what it is sent."""

import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from keyturn.gateway.tls import TlsIdentity
from keyturn.protocol.sealing import ReleaseKey
from keyturn_attestation.claims import Sharing, Statement
from keyturn_attestation.evidence import Challenge, answer, collect
from keyturn_attestation.simulate.cpu import MEASUREMENT, TCB
from tests.support.appliance import simulator

MODEL = f"sha256:{'1' * 64}+names:{'2' * 32}"
OPERATOR = f"ed25519:{'3' * 64}"


def policy_text(with_roots=True):
    roots = simulator().roots
    pins = f"""images = ["{MEASUREMENT.hex()}"]
models = ["{MODEL}"]
operators = ["{OPERATOR}"]
"""
    simulated = f"""[simulated]
amd_roots = {list(roots.amd)}
nvidia_roots = {list(roots.nvidia)}
nvidia_rim_roots = {list(roots.nvidia_rim)}
"""
    floor = "".join(f"{component} = {level}\n" for component, level in TCB.items())
    return f"{pins}[snp.minimum_tcb.genoa]\n{floor}{simulated * with_roots}"


def statement(**changes):
    fields = {
        "tls_certificate": b"",
        "release_key": ReleaseKey().public,
        "model": MODEL,
        "model_name": "m",
        "settings": f"sha256:{'4' * 64}",
        "cache_mode": "sealed",
        "sharing": Sharing(),
        "operator": OPERATOR,
        "gpu_mode": simulator().gpu_mode(),
    }
    return Statement(**fields | changes).model_dump_json()


def evidence(challenge=None, hardware=None, release=None, **changes):
    """It shares its reports with another challenge, so it has a path."""
    reports = partial(collect, hardware or simulator(), statement(**changes), release=release)
    return answer([challenge or os.urandom(32), os.urandom(32)], reports)[0]


def hardware_with(**replacements):
    honest = {name: getattr(simulator(), name) for name in ("cpu_evidence", "gpu_evidence")}
    return SimpleNamespace(**honest | replacements)


class Impostor(ThreadingHTTPServer):
    """Honest, until a test replaces `answer`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.tls = TlsIdentity()
        self.answer = self.evidence
        self.challenges = 0
        self.received = []  # everything but challenges
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def evidence(self, challenge=None, hardware=None, **changes):
        return evidence(challenge, hardware, **{"tls_certificate": self.tls.certificate} | changes)

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.context.wrap_socket(connection, server_side=True), address

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path == "/v1/evidence":
            assert "authorization" not in self.headers
            self.server.challenges += 1
            reply = self.server.answer(Challenge.model_validate_json(body).challenge)
            reply = reply if isinstance(reply, str) else reply.model_dump_json()
        else:
            self.server.received.append(str(self.headers).encode() + body)
            receipt = {
                "name": "a",
                "plan": "p",
                "released": True,
                "poll_seconds": 1,
                "signed_time": 0,
            }
            reply = json.dumps(receipt | {"data": []})
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass
