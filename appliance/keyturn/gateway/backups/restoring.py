"""Taking in an unpacked backup, its state and its adapters together."""

import os
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from keyturn.files import private_folder
from keyturn.gateway.backups.checking import check
from keyturn.gateway.backups.merging import LIVE, merge
from keyturn.protocol.backup import STATE, Restored
from keyturn.protocol.record import Record
from keyturn.protocol.signing import BadSignature

LOCK_SECONDS = 10


def restore_from(unpacked: Path, state: Path, adapters: Path) -> Restored:
    """All or nothing. It has connections of its own, so any thread may run it."""
    with (
        closing(sqlite3.connect(unpacked / STATE)) as backup,
        closing(sqlite3.connect(state, timeout=LOCK_SECONDS)) as db,
        ExitStack() as undo,
    ):
        check(backup)
        for file in unpacked.glob("adapters/*/*"):
            _sync(file)
        with db:
            db.execute("BEGIN IMMEDIATE")
            returned, left_out = merge(db, backup)
            placed = _place_adapters(db, unpacked / "adapters", adapters, undo)
        undo.pop_all()
    return Restored(returned=returned, left_out=left_out, adapter_files=placed)


def _place_adapters(db: sqlite3.Connection, source: Path, adapters: Path, undo: ExitStack) -> int:
    placed = 0
    for folder in source.glob("*"):
        row = db.execute(
            f"SELECT record FROM tenants WHERE id = ?1 AND EXISTS ({LIVE} AND tenant = ?1)",
            (folder.name,),
        ).fetchone()
        for file in folder.iterdir() if row and _keeps_adapters(row[0]) else ():
            target = private_folder(adapters / folder.name) / file.name
            with suppress(FileExistsError):
                target.hardlink_to(file)
                undo.callback(target.unlink, missing_ok=True)
                _sync(target.parent)
                placed += 1
    _sync(adapters)
    return placed


def _keeps_adapters(record: str) -> bool:
    with suppress(BadSignature):
        return not Record.unverified(record).erased
    return True


def _sync(path: Path) -> None:
    opened = os.open(path, os.O_RDONLY)
    try:
        os.fsync(opened)
    finally:
        os.close(opened)
