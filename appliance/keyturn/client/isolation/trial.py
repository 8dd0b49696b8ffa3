"""A simulated appliance that lasts for one audit, in a home of its own."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from keyturn.client import operator
from keyturn.errors import KeyturnError

HOST = "127.0.0.1"
_PR_SET_PDEATHSIG = 1


@contextmanager
def trial_appliance(model: str) -> Iterator[tuple[str, Path]]:
    """Its URL and policy. Meanwhile this process uses its home, and trusts its simulator."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    direct = f"{HOST},{urllib.request.getproxies().get('no', '')}"
    with (
        tempfile.TemporaryDirectory(prefix="keyturn-audit-") as home,
        _environment(KEYTURN_HOME=home, KEYTURN_ALLOW_SIMULATED="1", no_proxy=direct),
    ):
        operator.init(model)
        prctl = ctypes.CDLL(None).prctl
        appliance = subprocess.Popen(
            [sys.executable, "-P", "-m", "keyturn", "serve", "--simulate", "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # after Ctrl-C, it must still be there for the tenants to leave
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        try:
            _wait_until_healthy(url := f"https://{HOST}:{port}", appliance)
            yield url, Path(home, "simulated-policy.toml")
        finally:
            appliance.terminate()
            appliance.wait()


def _wait_until_healthy(url: str, appliance: subprocess.Popen[bytes]) -> None:
    while appliance.poll() is None:
        with suppress(httpx2.TransportError):  # it asks nothing secret, so needs no certificate
            if httpx2.get(f"{url}/healthz", verify=False, trust_env=False).status_code == 200:
                return
        time.sleep(0.2)
    raise KeyturnError("the simulated appliance could not start, for the reason above")


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
