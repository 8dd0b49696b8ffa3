"""Debian's packages: choosing them for a lock, and offering apt the locked ones alone."""

import hashlib
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from email.parser import HeaderParser
from functools import cache
from io import BytesIO
from pathlib import Path

from image.builder.packages import Package, fetch, read_lock
from keyturn.errors import KeyturnError

STABLE = "trixie"
TESTING = "forky"  # for the SEV-SNP and TDX firmware, which stable lacks
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
SECURITY_POOL = "pool/updates/"
SNAPSHOT = "Mirrors drop old versions, so set DEBIAN_MIRROR to a snapshot of the lock's day.\n  "


@cache
def mirror() -> str:
    if chosen := os.environ.get("DEBIAN_MIRROR"):
        return chosen.rstrip("/")
    asking = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    known = _output(*asking).split() if shutil.which("apt-get") else []
    if found := [url for url in known if url.startswith("http")]:
        return found[0].rstrip("/")
    raise KeyturnError("set DEBIAN_MIRROR to a mirror of Debian, since apt here knows of none")


def security_mirror() -> str:
    """Mirrors and snapshots alike keep it beside the main archive."""
    return "/debian-security".join(mirror().rsplit("/debian", 1))


def locked(name: str) -> list[Package]:
    def url_of(package: Package) -> str:
        archive = security_mirror() if package.path.startswith(SECURITY_POOL) else mirror()
        return f"{archive}/{package.path}"

    fetch(packages := read_lock(name), url_of, SNAPSHOT)
    return packages


def unpack(packages: Iterable[Package], folder: Path) -> None:
    """Their files alone. No script of theirs is run."""
    for package in packages:
        with _member(package, "data") as files:
            files.extractall(folder, filter="tar")


def publish(packages: Iterable[Package], folder: Path) -> None:
    """A repository of these packages."""
    (folder / "pool").mkdir(parents=True)
    entries = []
    for package in packages:
        with _member(package, "control") as files:
            control = files.extractfile("./control")
            assert control
            entry = control.read().decode().rstrip()
        path = f"pool/{Path(package.path).name}"
        shutil.copyfile(package.file, folder / path)
        size = package.file.stat().st_size
        entries.append(f"{entry}\nFilename: {path}\nSize: {size}\nSHA256: {package.sha256}\n")
    index, path = "\n".join(entries).encode(), "main/binary-amd64/Packages"
    suite = folder / "dists" / STABLE
    (suite / path).parent.mkdir(parents=True)
    (suite / path).write_bytes(index)
    (suite / "Release").write_text(
        f"Codename: {STABLE}\nDate: Thu, 01 Jan 2026 00:00:00 UTC\nComponents: main\n"
        f"Architectures: amd64\nSHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} {path}\n"
    )


class Archive:
    """Today's packages, as apt finds them and checks them against Debian's signatures."""

    def __init__(self, folder: Path, suite: str) -> None:
        if not (shutil.which("apt-get") and Path(KEYRING).exists()):
            raise KeyturnError(
                "refreshing the lock needs apt, and the package debian-archive-keyring"
            )
        sources = [(mirror(), suite), (security_mirror(), f"{suite}-security")]
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "status").touch()
        (folder / "sources.list").write_text(
            "".join(f"deb [signed-by={KEYRING}] {url} {name} main\n" for url, name in sources)
        )
        settings = {
            "Dir::State": folder,
            "Dir::State::Status": folder / "status",
            "Dir::Cache": folder,
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": os.devnull,
            "Dir::Etc::PreferencesParts": os.devnull,
            "APT::Architecture": "amd64",
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",
            "pkgCacheGen::ForceEssential": ",",  # or apt would count itself in
        }
        self._options = [f"-o{name}={value}" for name, value in settings.items()]
        _output("apt-get", *self._options, "update", "--error-on=any")

    def with_dependencies(self, names: Iterable[str]) -> list[Package]:
        plan = _output("apt-get", *self._options, "install", "--simulate", "?essential", *names)
        steps = [line.split() for line in plan.splitlines() if line.startswith("Inst ")]
        return self.alone(f"{name}={version.lstrip('(')}" for _, name, version, *_ in steps)

    def alone(self, names: Iterable[str]) -> list[Package]:
        shown = _output("apt-cache", *self._options, "show", "--no-all-versions", *names)
        entries = map(HeaderParser().parsestr, shown.strip().split("\n\n"))
        fields = "Package", "Version", "SHA256", "Filename"
        found = [Package(*(entry[field] for field in fields)) for entry in entries]
        return list({package.name: package for package in found}.values())


@contextmanager
def archive(suite: str) -> Iterator[Archive]:
    with tempfile.TemporaryDirectory() as folder:
        yield Archive(Path(folder), suite)


def _member(package: Package, name: str) -> tarfile.TarFile:
    """A .deb is an `ar` archive: each member has a header of 60 bytes, and an even length."""
    with package.file.open("rb") as file:
        file.seek(len(b"!<arch>\n"))
        while not (header := file.read(60)).startswith(f"{name}.tar".encode()):
            file.seek(-(-int(header[48:58]) // 2) * 2, os.SEEK_CUR)
        return tarfile.open(fileobj=BytesIO(file.read(int(header[48:58]))))


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
