"""`keyturn tenant agent`: keeps the newest record, and releases again after each restart."""

import logging
import os
import random
import re
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from keyturn.client.keeper import Keeper
from keyturn.client.tenant import Tenant
from keyturn.client.verification import reread
from keyturn.errors import InputError, KeyturnError

MIN_POLL_SECONDS = 1
MAX_POLL_SECONDS = 120
RETRY_SECONDS = 3

log = logging.getLogger("keyturn")


def run(tenants: list[Tenant], evidence_folder: Path | None) -> None:
    """Watch over each tenant until SIGTERM or SIGINT."""
    for tenant in tenants:  # a mistyped name or policy is reported now, not at the next reboot
        remembered = tenant.store.read().policy
        reread(tenant.policy or remembered)()
        if not os.access(tenant.store.path.resolve().parent, os.W_OK):
            raise InputError(f"{tenant.store.path} is read-only, but must keep the newest record")
        if evidence_folder:
            tenant.keeper = Keeper(evidence_folder / tenant.store.name)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with ThreadPoolExecutor(len(tenants)) as pool:
        watches = [pool.submit(watch, tenant, stop) for tenant in tenants]
        # One that fails unforeseen ends the agent, rather than leave its tenant unwatched.
        finished, _ = wait(watches, return_when=FIRST_COMPLETED)
        stop.set()
    finished.pop().result()


def watch(tenant: Tenant, stop: threading.Event) -> None:
    news, poll_seconds = None, 0.0
    while not stop.is_set():
        try:
            receipt = tenant.visit()
            if not (receipt.released or tenant.erased):
                receipt = tenant.release()
                news = None
            poll_seconds = min(max(receipt.poll_seconds, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
            latest = "the key is released" if receipt.released else "erased, so nothing is released"
            pause = poll_seconds
        except (KeyturnError, OSError) as error:
            latest, pause = ascii(str(error))[1:-1], max(poll_seconds, RETRY_SECONDS)
        # A refusal quotes nonces and times, which differ at each attempt.
        if (gist := re.sub("[0-9a-f]", "", latest)) != news:
            log.info("%s: %s", tenant.store.name, latest)
            news = gist
        stop.wait(pause * random.uniform(0.5, 1))  # so that agents do not all return at once
    tenant.close()
