"""`keyturn tenant agent`: keeps the newest record, and releases again after each restart."""

import logging
import os
import random
import re
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from keyturn.client.credential_store import find_credentials
from keyturn.client.keeper import Keeper
from keyturn.client.tenant import Tenant
from keyturn.client.verification import find_policy
from keyturn.client.visitor import Holder, Visitor
from keyturn.errors import InputError, KeyturnError
from keyturn.protocol.visit import Receipt

MIN_POLL_SECONDS = 1
MAX_POLL_SECONDS = 120
RETRY_SECONDS = 3

log = logging.getLogger("keyturn")


def charges(
    names: Sequence[str], files: Sequence[str], url: str | None, policy: Path | None
) -> list[Visitor]:
    """The named key files, and the credentials. The environment's stand in for missing files."""
    tenants = [Tenant(name, url, policy) for name in dict.fromkeys(names)]
    lacking = not (tenants and all(os.access(each.store.path, os.F_OK) for each in tenants))
    stores = find_credentials(files=files) if files or lacking else []
    if not (tenants or stores):
        raise InputError("name a key file, or give --credential-file or KEYTURN_CREDENTIAL")
    covered = {store.name for store in stores}
    holders = [Holder(store, url, find_policy(policy)) for store in stores]
    return [*(each for each in tenants if each.store.name not in covered), *holders]


def run(tenants: Sequence[Visitor], evidence_folder: Path | None) -> None:
    """Watch over each tenant until SIGTERM or SIGINT."""
    for tenant in tenants:  # a mistyped name or policy is reported now, not at the next reboot
        tenant.policy_source()()
        if isinstance(tenant, Tenant):
            _check_writable(tenant.store.path)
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


def _check_writable(key_file: Path) -> None:
    if not os.access(key_file.resolve().parent, os.W_OK):
        raise InputError(
            f"{key_file} is read-only, but must keep the newest record; "
            "a credential from `keyturn tenant export` needs no writing"
        )


def watch(
    tenant: Visitor,
    stop: threading.Event,
    *,
    release: bool = True,
    least_seconds: float = MIN_POLL_SECONDS,
) -> None:
    news, poll_seconds = None, least_seconds
    while not stop.is_set():
        try:
            receipt = tenant.visit()
            if release and not (receipt.released or tenant.erased):
                receipt = tenant.release()
                news = None
            poll_seconds = min(max(receipt.poll_seconds, least_seconds), MAX_POLL_SECONDS)
            level, latest, pause = logging.INFO, _state(tenant, receipt), poll_seconds
        except (KeyturnError, OSError) as error:
            level, latest = logging.WARNING, ascii(str(error))[1:-1]
            pause = max(poll_seconds, RETRY_SECONDS)
        # A refusal quotes nonces and times, which differ at each attempt.
        if (gist := re.sub("[0-9a-f]", "", latest)) != news and not stop.is_set():
            log.log(level, "%s: %s", tenant.store.name, latest)
            news = gist
        stop.wait(pause * random.uniform(0.5, 1))  # so that agents do not all return at once
    tenant.close()


def _state(tenant: Visitor, receipt: Receipt) -> str:
    if receipt.suspended:
        return "suspended by the operator"
    if receipt.released:
        return "the key is released"
    return "erased, so nothing is released" if tenant.erased else "the next request will release"
