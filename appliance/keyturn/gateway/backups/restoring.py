"""Taking in an unpacked backup, its state and its adapters together."""

import hashlib
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from keyturn.files import private_folder, sync
from keyturn.gateway.backups.checking import check
from keyturn.gateway.backups.merging import LIVE, drop_known_usage, merge
from keyturn.protocol.backup import STATE, Restored
from keyturn.protocol.holdings import NONE, WAITING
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
        drop_known_usage(backup, state)
        lacking = [file for file in unpacked.glob("adapters/*/*") if _is_lacking(file, adapters)]
        for file in lacking:
            sync(file)
        with db:
            db.execute("BEGIN IMMEDIATE")
            returned, left_out = merge(db, backup)
            wanted = [file for file in lacking if _is_wanted(file, db)]
            for file in wanted:
                target = private_folder(adapters / file.parent.name) / file.name
                undo.callback(file.replace(target).unlink, missing_ok=True)
            for folder in {adapters, *(adapters / file.parent.name for file in wanted)}:
                sync(folder)
        undo.pop_all()
    return Restored(returned=returned, left_out=left_out, adapter_files=len(wanted))


def _is_lacking(file: Path, adapters: Path) -> bool:
    """Whether it is whole, and the appliance's own copy is missing or damaged."""
    names = {file.name, file.name.removesuffix(WAITING)}
    own = (adapters / file.parent.name / name for name in names)
    return not any(map(_is_whole, own)) and _is_whole(file)


def _is_whole(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.stem.endswith(hashlib.file_digest(file, "sha256").hexdigest())


def _is_wanted(file: Path, db: sqlite3.Connection) -> bool:
    """Not if its tenant has left, or has since replaced, removed or erased it."""
    query = f"SELECT record FROM tenants WHERE id = ?1 AND EXISTS ({LIVE} AND tenant = ?1)"
    if not (row := db.execute(query, (file.parent.name,)).fetchone()):
        return False
    holdings, (name_id, _, version) = NONE, file.stem.partition("-")
    with suppress(BadSignature):
        if (record := Record.unverified(row[0])).erased:
            return False
        holdings = record.adapters
    return version >= holdings.version_of(name_id)
