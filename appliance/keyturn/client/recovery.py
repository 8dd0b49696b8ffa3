"""Releasing on `key_not_released`, for the clients and the proxy that hold credentials."""

import json
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import httpx2

from keyturn.client import agent
from keyturn.client.credential_store import CredentialStore
from keyturn.client.http import api_error
from keyturn.client.keeper import Keeper
from keyturn.client.verification import PolicySource
from keyturn.client.visitor import Holder, released
from keyturn.errors import ApiError, AttestationRefused, KeyturnError
from keyturn.protocol.signing import BadSignature
from keyturn.protocol.tokens import Token

MIN_POLL_SECONDS = 5  # an application may run as many copies

Remedy = Callable[[bytes], httpx2.Response | None]


class _SharedRelease:
    """One tenant's releases. Requests that failed together share one, and its outcome."""

    def __init__(self, holder: Holder) -> None:
        self.holder, self._lock = holder, threading.Lock()
        self._ended = -math.inf
        self._failure: Exception | None = None

    def __call__(self, sent: float) -> None:
        with self._lock:
            resting = self._failure and time.monotonic() < self._ended + agent.RETRY_SECONDS
            if self._ended <= sent and not resting:
                self._failure = None
                try:
                    # A plain visit first, which needs no evidence if another holder was quicker.
                    receipt = self.holder.visit()
                    wanted = not (receipt.released or self.holder.erased)
                    released(self.holder.release() if wanted else receipt)
                except (KeyturnError, OSError) as error:
                    self._failure = error
                self._ended = time.monotonic()
            if self._failure:
                raise self._failure


class Recovery:
    """Polls for each tenant's newest record, so as to have it when a release is needed."""

    def __init__(
        self,
        stores: Sequence[CredentialStore],
        url: str,
        policy: PolicySource,
        keeper: Keeper | None = None,
    ) -> None:
        self._stores, self._url, self._policy, self._keeper = stores, url, policy, keeper
        self._start()

    def _start(self) -> None:
        stop, self._pid = threading.Event(), os.getpid()
        self.close = weakref.finalize(self, stop.set)  # many clients are dropped, not closed
        self._releases: dict[str, _SharedRelease] = {}
        for store in self._stores:
            holder = Holder(store, self._url, self._policy)
            holder.keeper = self._keeper
            self._releases[store.tenant_id] = _SharedRelease(holder)
            options = {"release": False, "least_seconds": MIN_POLL_SECONDS}
            threading.Thread(
                None, agent.watch, f"keyturn {store.name}", (holder, stop), options, daemon=True
            ).start()

    def now(self) -> float:
        """To be noted before a request is sent."""
        if self._pid != os.getpid():  # a fork leaves threads behind, and their locks held
            self.close()
            self._start()
        return time.monotonic()

    def remedy(
        self, request: httpx2.Request, response: httpx2.Response, sent: float
    ) -> Remedy | None:
        """If the response may call for a release, what to do with its body. That blocks, and
        gives the response to pass on, or None if the request should be sent again."""
        release = self._release_for(request) if response.status_code == 503 else None
        if release is None:
            return None

        def remedy(body: bytes) -> httpx2.Response | None:
            if api_error(503, body).code == "key_not_released":
                try:
                    release(sent)
                except AttestationRefused:
                    raise
                except (KeyturnError, OSError) as error:
                    return _unserved(f"The credential could not release the key: {error}")
                if isinstance(request.stream, httpx2.ByteStream):
                    return None
                return _unserved("The key is released now. Send this streamed request again.")
            return httpx2.Response(503, headers=response.headers, stream=httpx2.ByteStream(body))

        return remedy

    def _release_for(self, request: httpx2.Request) -> _SharedRelease | None:
        token = request.headers.get("authorization", "").partition(" ")[2].strip()
        with suppress(BadSignature):
            if release := self._releases.get(Token.unverified(token).iss):
                Token.verify(token, release.holder.store.identity)
                return release
        return None


def _unserved(message: str) -> httpx2.Response:
    body = json.dumps(ApiError(503, "key_not_released", message).body()).encode()
    headers = {"content-type": "application/json", "retry-after": str(agent.RETRY_SECONDS)}
    return httpx2.Response(503, headers=headers, stream=httpx2.ByteStream(body))
