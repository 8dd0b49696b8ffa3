"""Adapters' files on the host's disk, which may fill up, hang, lose, alter or swap any of them."""

import asyncio
import os
import secrets
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path

from keyturn.engine.adapters.envelope import Address, Damaged, Label, Reader, Writer
from keyturn.engine.keyring import Holder
from keyturn.files import private_folder, sync
from keyturn.protocol.holdings import (
    FILE,
    WAITING,
    Holdings,
    file_name,
    serial_of,
    version,
)

MAX_WAITING = 4
WAITING_SECONDS = 7 * 86_400


class Shelf:
    """Its methods wait for the disk, and so are for `run`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._drafts = folder, folder / ".drafts"
        self._threads = ThreadPoolExecutor(4)  # of its own, so that a hung disk stops nothing else
        shutil.rmtree(self._drafts, ignore_errors=True)

    def run[Result](self, work: Callable[..., Result], *args: object) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._threads.submit(work, *args))

    def draft(self, holder: Holder, name_id: str, label: Label) -> Draft:
        serial = holder.adapters.next_serial
        address = Address(holder.storage_keys[-1], holder.tenant, name_id, serial)
        return Draft(private_folder(self._drafts), self._folder / holder.tenant, address, label)

    def open(self, holder: Holder, name_id: str) -> Reader:
        held = holder.adapters.version_of(name_id)
        # The suffixes are in the order in which a sweep renames the file.
        for key, suffix in product(reversed(holder.storage_keys), [WAITING, ""]):
            address = Address(key, holder.tenant, name_id, serial_of(held))
            with suppress(OSError, Damaged), ExitStack() as on_failure:
                path = self._folder / holder.tenant / (file_name(name_id, held) + suffix)
                file = on_failure.enter_context(open(path, "rb", opener=_without_waiting))
                reader = Reader(file, address, held.partition("-")[2])
                on_failure.pop_all()
                return reader
        raise Damaged

    def label(self, holder: Holder, name_id: str) -> Label | None:
        try:
            (reader := self.open(holder, name_id)).close()
        except Damaged:
            return None
        return reader.label

    def sweep(self, tenant: str, holdings: Holdings, erased: bool) -> None:
        """Delete what the record has put behind it, and uploads that no record came for.

        A file that is ahead of the record stays, since the record may be a stale one.
        """
        waiting = []
        for path in _files(self._folder / tenant):
            with suppress(OSError):
                if match := FILE.fullmatch(path.name):
                    stored, held = match[2], holdings.version_of(match[1])
                    if stored < held:
                        path.unlink()
                    elif match[3] and stored == held:
                        path.replace(path.with_suffix(""))
                    elif match[3]:
                        waiting.append((time.time() - path.stat().st_mtime, path))
        for place, (age, path) in enumerate(sorted(waiting)):
            if erased or place >= MAX_WAITING or age > WAITING_SECONDS:
                with suppress(OSError):
                    path.unlink()


class Draft:
    """A file that appears in its tenant's folder whole, or not at all."""

    def __init__(self, drafts: Path, folder: Path, address: Address, label: Label) -> None:
        self._path, self._folder, self._address = drafts / secrets.token_hex(16), folder, address
        self._file = self._path.open("xb")
        self._writer = Writer(self._file, address, label)
        self.write = self._writer.write

    def finish(self) -> str:
        """Gives its version. The old one will be deleted on the strength of this, so it syncs."""
        stored = version(self._address.serial, self._writer.finish())
        self._file.flush()
        os.fsync(self._file.fileno())
        return stored

    def keep(self, stored: str) -> None:
        name = file_name(self._address.name_id, stored) + WAITING
        self._path.rename(private_folder(self._folder) / name)
        sync(self._folder)
        sync(self._folder.parent)

    def close(self) -> None:
        for step in self._file.close, self._path.unlink:
            with suppress(OSError):
                step()


def _files(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a pipe in a file's place would wait for ever
