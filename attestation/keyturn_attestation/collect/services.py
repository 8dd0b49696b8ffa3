"""HTTP to the vendors' services, within their rate limits."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache

import httpx2

from keyturn_attestation.collect.sources import CollateralSettings, Service
from keyturn_attestation.errors import CollectionFailed

MAX_ANSWER_BYTES = 512 << 10
REQUEST_SECONDS = 15.0
PATIENCE_SECONDS = 30.0  # AMD asks for pauses of 10 s
ATTEMPTS = 3
LONGEST_PAUSE_SECONDS = 3600.0
NVIDIA_KEY_VARIABLE = "KEYTURN_NVIDIA_API_KEY"  # optional, and no setting, since it is a secret

_tls = cache(httpx2.create_ssl_context)  # loading the system's roots takes longer than a request


@dataclass(frozen=True)
class Request:
    service: Service
    path: str = ""
    ocsp: bytes | None = None  # posted, if given


@dataclass
class Backoff:
    """After each failure in a row, wait twice as long."""

    seconds: float
    longest: float
    until: float = 0.0
    cause: str = ""

    def fail(self, cause: str, asked: float = 0.0) -> None:
        self.cause, self.until = cause, time.time() + max(self.seconds, asked)
        self.seconds = min(2 * self.seconds, self.longest)

    @property
    def remaining(self) -> float:
        return max(0.0, self.until - time.time())


class Services:
    def __init__(self, settings: CollateralSettings) -> None:
        self._settings = settings
        self._outages: dict[Service, Backoff] = {}

    def ask(self, request: Request, patient: bool) -> httpx2.Response:
        """A caller is `patient` if it has no older answer to go on with."""
        url = self._settings.url(request.service) + request.path
        deadline = time.time() + PATIENCE_SECONDS * patient
        for _ in range(ATTEMPTS if patient else 1):
            outage = self._outages.setdefault(request.service, Backoff(1, 600))
            if pause := outage.remaining:
                if outage.until > deadline:
                    break
                time.sleep(pause)
            try:
                answer = asyncio.run(_exchange(url, _headers(request), request.ocsp))
            except TimeoutError:
                outage.fail(f"{url} did not answer in {REQUEST_SECONDS:g} s")
            # A mistyped proxy gives the last two.
            except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ImportError, ValueError) as error:
                outage.fail(f"cannot reach {url}: {str(error) or type(error).__name__}")
            else:
                status = f"{url} answered {answer.status_code} {answer.reason_phrase}"
                if answer.status_code in (408, 429) or answer.is_server_error:
                    outage.fail(status, _retry_after(answer.headers.get("retry-after", "")))
                    continue
                del self._outages[request.service]
                if answer.status_code != 200:
                    raise CollectionFailed(status)
                return answer
        raise CollectionFailed(outage.cause)


def _headers(request: Request) -> dict[str, str]:
    headers = {"accept-encoding": "identity"}
    if request.ocsp:
        headers["content-type"] = "application/ocsp-request"
    key = os.environ.get(NVIDIA_KEY_VARIABLE, "").strip()
    if key and request.service.startswith("nvidia"):
        if not (key.isascii() and key.isprintable()):  # the library's error would quote it
            raise CollectionFailed(f"{NVIDIA_KEY_VARIABLE} has a character that no key has")
        headers["authorization"] = f"Bearer {key}"
    return headers


async def _exchange(url: str, headers: dict[str, str], body: bytes | None) -> httpx2.Response:
    """Asynchronous, for one deadline over all reads. It follows no redirect."""
    method = "POST" if body else "GET"
    async with (
        asyncio.timeout(REQUEST_SECONDS),
        httpx2.AsyncClient(verify=_tls(), timeout=None, follow_redirects=False) as client,
        client.stream(method, url, headers=headers, content=body) as answer,
    ):
        content = bytearray()
        async for chunk in answer.aiter_raw():
            content += chunk
            if len(content) > MAX_ANSWER_BYTES:
                raise CollectionFailed(f"{url} sent more than {MAX_ANSWER_BYTES >> 10} KiB")
    answer.headers.pop("content-encoding", None)  # unpacking would get round the limit
    return httpx2.Response(answer.status_code, headers=answer.headers, content=bytes(content))


def _retry_after(header: str) -> float:
    """Seconds, or a date."""
    with suppress(ValueError, OverflowError):
        if header.isdecimal():
            return min(int(header), LONGEST_PAUSE_SECONDS)
        return min(parsedate_to_datetime(header).timestamp() - time.time(), LONGEST_PAUSE_SECONDS)
    return 0.0
