"""A backup's way out of the gateway, and back in.

The host owns these folders, and can put a link in any file's place at any time. None may lead a
read or a write to the VM's own files, among which is the TLS key.
"""

import errno
import hashlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import gevent
from flask import Response, request

from keyturn.errors import ApiError
from keyturn.files import private_folder
from keyturn.gateway.aside import aside
from keyturn.gateway.backups.merging import LIVE
from keyturn.gateway.backups.restoring import restore_from
from keyturn.gateway.desk import Desk
from keyturn.protocol.backup import (
    ADAPTER,
    CHUNK,
    MEDIA_TYPE,
    STATE,
    Member,
    RestoreArguments,
    Restored,
    invalid_backup,
    pack,
    unpack,
)
from keyturn.protocol.holdings import WAITING

SCRATCH = ".backups"  # among the adapters, so that a file moves into place without a copy
SPARE_BYTES = 64 << 20  # of the disk, for the state's own writes
NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def clear_scratch(desk: Desk) -> None:
    """Of what a crash has left."""
    shutil.rmtree(desk.runtime.adapters / SCRATCH, ignore_errors=True)


def backup(desk: Desk) -> Response:
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(_scratch(desk, desk.state.path.stat().st_size))
        tenants = aside(partial(_snapshot, desk.state.path, scratch / STATE))
        files = _files(scratch / STATE, desk.runtime.adapters, tenants)
        response = Response(_politely(pack(files)), mimetype=MEDIA_TYPE)
        response.call_on_close(cleanup.pop_all().close)
        return response


def restore(desk: Desk, signed: RestoreArguments) -> Restored:
    with _scratch(desk, signed.size) as scratch:
        _save(unpack(_politely(_upload(signed))), scratch)
        with desk.departures.lock:
            restored = aside(partial(restore_from, scratch, desk.state.path, desk.runtime.adapters))
            desk.state.reload()
    desk.departures.finish()
    return restored


def _save(members: Iterable[Member], scratch: Path) -> None:
    for member in members:
        private_folder((path := scratch / member.name).parent)
        try:
            with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(member.chunks)
        except FileExistsError:
            raise invalid_backup("it holds a file twice") from None


@contextmanager
def _scratch(desk: Desk, room: int) -> Iterator[Path]:
    full = ApiError(507, "disk_full", f"The appliance needs {room + SPARE_BYTES:,} free bytes.")
    if shutil.disk_usage(desk.runtime.adapters).free < room + SPARE_BYTES:
        raise full
    folder = Path(tempfile.mkdtemp(dir=private_folder(desk.runtime.adapters / SCRATCH)))
    try:
        yield folder
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise full from None
        raise
    finally:
        aside(partial(shutil.rmtree, folder, ignore_errors=True))


def _snapshot(state: Path, copy: Path) -> list[str]:
    """The state at one instant, and its tenants' ids."""
    with closing(sqlite3.connect(state)) as db:
        db.execute("VACUUM INTO ?", (str(copy),))
    with closing(sqlite3.connect(copy)) as db:
        return [tenant for (tenant,) in db.execute(LIVE)]


def _files(state: Path, adapters: Path, tenants: list[str]) -> Iterator[Member]:
    with os.fdopen(os.open(state, NO_LINK), "rb") as snapshot:
        yield _member(STATE, snapshot)
    for tenant in sorted(aside(lambda: {path.name for path in adapters.iterdir()} & {*tenants})):
        with ExitStack() as opened:
            for name, file in aside(partial(_open_all, adapters / tenant, opened)).items():
                yield _member(name, file)


def _open_all(folder: Path, opened: ExitStack) -> dict[str, BinaryIO]:
    """All at once, so that the tenant can replace or delete them while they are being sent."""
    files: dict[str, BinaryIO] = {}
    with suppress(FileNotFoundError):
        opened.callback(os.close, inside := os.open(folder, NO_LINK))
        for entry in sorted(os.scandir(inside), key=lambda entry: entry.name):
            name = f"adapters/{folder.name}/{entry.name}"
            if ADAPTER.fullmatch(name) and entry.is_file(follow_symlinks=False):
                for candidate in (entry.name, entry.name.removesuffix(WAITING)):  # if just renamed
                    with suppress(FileNotFoundError):
                        number = os.open(candidate, NO_LINK, dir_fd=inside)
                        files[name] = opened.enter_context(os.fdopen(number, "rb"))
                        break
    return files


def _member(name: str, file: BinaryIO) -> Member:
    size = os.fstat(file.fileno()).st_size
    return Member(name, size, (file.read(min(CHUNK, left)) for left in range(size, 0, -CHUNK)))


def _upload(signed: RestoreArguments) -> Iterator[bytes]:
    digest, left = hashlib.sha256(), signed.size
    while left and (chunk := request.stream.read(min(CHUNK, left))):
        digest.update(chunk)
        left -= len(chunk)
        yield chunk
    if left:
        raise invalid_backup("it is cut short")
    if digest.hexdigest() != signed.sha256:
        raise invalid_backup("it is not the file that the operator signed for")


def _politely(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A fast peer never makes the socket wait, so nobody else would get a turn."""
    for chunk in chunks:
        yield chunk
        gevent.sleep(0)
