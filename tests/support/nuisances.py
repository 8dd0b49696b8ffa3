"""Clients that are slow, silent or too many. They only ever reach the test's own appliance."""

import json
import secrets
import socket
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2

from tests.support.contract import in_contract

UNVERIFIED = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
UNVERIFIED.check_hostname, UNVERIFIED.verify_mode = False, ssl.CERT_NONE


def connect(appliance, tls=True, seconds=120):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that it soon fills
    connection.settimeout(seconds)
    connection.connect(("127.0.0.1", appliance.port))
    return UNVERIFIED.wrap_socket(connection) if tls else connection


def head(route, length, token="none"):
    lines = f"POST {route} HTTP/1.1", "host: a", f"authorization: Bearer {token}"
    return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()


@contextmanager
def flood(appliance, threads=8):
    """Of the routes that need no token, and of bad tokens. Counts the answers by their kind."""
    seen, over = Counter(), threading.Event()

    def requests():
        yield "GET", "/healthz", None
        yield "POST", "/v1/evidence", json.dumps({"challenge": secrets.token_urlsafe(32) + "="})
        for route in ("evidence", "tenant", "operator", "operator/restore", "completions", "none"):
            yield "POST", f"/v1/{route}", secrets.token_bytes(500)
        yield "GET", f"/{secrets.token_hex()}", None
        yield "GET", "/metrics", None

    def keep_sending():
        while not over.is_set():
            with httpx2.Client(base_url=appliance.url, verify=UNVERIFIED, timeout=60) as client:
                for method, route, body in requests():
                    headers = {"authorization": f"Bearer {secrets.token_urlsafe(200)}"}
                    reply = client.request(method, route, content=body, headers=headers)
                    status = reply.status_code
                    assert status == 200 or in_contract(status, reply.json()["error"]), reply.text
                    seen[route if status == 200 else status] += 1

    with ThreadPoolExecutor(threads) as pool:
        senders = [pool.submit(keep_sending) for _ in range(threads)]
        try:
            yield seen
        finally:
            over.set()
    for sender in senders:
        sender.result()
