"""Lock files, and getting exactly the packages that they name."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import httpx2

from image.builder.places import CACHE, LOCKS
from keyturn.errors import KeyturnError

REFRESH = "`make image-lock` locks today's versions instead, which changes the measurement"


@dataclass(frozen=True, order=True)
class Package:
    name: str
    version: str
    sha256: str
    path: str  # from the top of any mirror

    @property
    def file(self) -> Path:
        return CACHE / "packages" / self.sha256


def read_lock(name: str) -> list[Package]:
    return [Package(*line.split()) for line in (LOCKS / f"{name}.txt").read_text().splitlines()]


def write_lock(name: str, packages: Iterable[Package]) -> None:
    lines = [" ".join(astuple(package)) + "\n" for package in sorted(packages)]
    (LOCKS / f"{name}.txt").write_text("".join(lines))


def fetch(packages: list[Package], url_of: Callable[[Package], str], advice: str = "") -> None:
    """Afterwards each package's `file` has the locked hash."""
    transport = httpx2.HTTPTransport(retries=3)
    with (
        httpx2.Client(transport=transport, follow_redirects=True, timeout=120) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        results = pool.map(lambda package: _fetch(client, package, url_of), packages)
        faults = [fault for fault in results if fault]
    if faults:
        raise KeyturnError("\n  ".join(["cannot get what is locked:", *faults, advice + REFRESH]))


def _fetch(client: httpx2.Client, package: Package, url_of: Callable[[Package], str]) -> str | None:
    if package.file.exists() and _matches(package.file.read_bytes(), package):
        return None
    url, named = url_of(package), f"{package.name} {package.version}"
    try:
        response = client.get(url)
    except httpx2.HTTPError as error:
        return f"{named}: {url} cannot be reached ({error})"
    if response.status_code != 200:
        return f"{named}: {url} gives {response.status_code}"
    if not _matches(response.content, package):
        return f"{named}: {url} has another hash than the lock"
    package.file.parent.mkdir(parents=True, exist_ok=True)
    package.file.write_bytes(response.content)
    return None


def _matches(content: bytes, package: Package) -> bool:
    return hashlib.sha256(content).hexdigest() == package.sha256
