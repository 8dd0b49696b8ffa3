"""Merging a backup's state into the live one: what is missing returns, and nothing rolls back."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from keyturn.gateway import usage
from keyturn.protocol.names import Name
from keyturn.protocol.record import Record
from keyturn.protocol.signing import BadSignature

LIVE = "SELECT tenant FROM accounts WHERE NOT removed AND tenant NOT NULL"


class AccountRow(NamedTuple):
    id: Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]
    name: Name
    plan: Name
    tenant: str | None
    invite: str | None
    suspended: bool
    removed: bool
    changed: Annotated[int, Field(ge=0, le=1 << 53)]


def drop_known_usage(backup: sqlite3.Connection, state: Path) -> None:
    """Usage is most of a backup. This takes no lock, and the merge then holds its own briefly."""
    covers = " AND ".join(f"held.{name} >= saved.{name}" for name in usage.COUNTS)
    backup.execute("PRAGMA journal_mode = OFF")  # it is a scratch copy
    backup.execute("ATTACH ? AS live", (str(state),))
    with backup:
        backup.execute(f"""
            DELETE FROM usage AS saved WHERE EXISTS (
                SELECT 1 FROM meters AS theirs JOIN live.meters AS ours USING (account, user)
                JOIN live.usage AS held ON held.meter = ours.id
                WHERE theirs.id = saved.meter AND held.hour = saved.hour AND held.run = saved.run
                AND {covers}
            )
        """)
    backup.execute("DETACH live")


def merge(db: sqlite3.Connection, backup: sqlite3.Connection) -> tuple[list[str], list[str]]:
    """The names of the tenants that have returned, and of those that cannot."""
    before = set(db.execute(LIVE))
    invites, plans = (backup.execute(f"SELECT * FROM {t}") for t in ("used_invites", "plans"))
    db.executemany("INSERT OR IGNORE INTO used_invites VALUES (?)", invites)
    db.executemany("INSERT OR IGNORE INTO plans VALUES (?, ?)", plans)
    for key in backup.execute("SELECT id, identity, blocked, record FROM tenants"):
        _merge_key(db, *key)
    db.execute(
        "UPDATE accounts SET tenant = NULL WHERE tenant IN (SELECT id FROM tenants WHERE blocked)"
    )
    returned: list[str] = []
    left_out: list[str] = []
    # Removed ones first, since their names and keys may have passed to others.
    for row in backup.execute("SELECT * FROM accounts ORDER BY removed DESC, name"):
        theirs = AccountRow(*row)
        was_here, is_here = _merge_account(db, theirs)
        if not (was_here or theirs.removed):
            (returned if is_here else left_out).append(theirs.name)
    after = set(db.execute(LIVE))
    db.executemany("UPDATE tenants SET leaving = 1 WHERE id = ?", before - after)
    db.executemany("UPDATE tenants SET leaving = 0 WHERE id = ? AND leaving", after - before)
    usage.merge(db, backup)
    return returned, left_out


def _merge_key(
    db: sqlite3.Connection, tenant: str, identity: bytes, blocked: int, record: str
) -> None:
    held = db.execute("SELECT blocked, record FROM tenants WHERE id = ?", (tenant,)).fetchone()
    if held and not _is_newer(record, held[1], identity):
        record = held[1]
    if held != (merged := (bool(blocked or (held and held[0])), record)):
        db.execute(
            "INSERT INTO tenants (id, identity, blocked, record) VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET blocked = ?3, record = ?4",
            (tenant, identity, *merged),
        )


def _is_newer(record: str, held: str, identity: bytes) -> bool:
    if record != held:
        with suppress(BadSignature):
            offered = Record.verify(record, identity)
            with suppress(BadSignature):  # a damaged copy is overwritten
                return offered.may_replace(Record.verify(held, identity))
            return True
    return False


def _merge_account(db: sqlite3.Connection, theirs: AccountRow) -> tuple[bool, bool]:
    """The later copy wins, except that a removal is undone. Says if it was here, and if it is."""

    def exists(rows: str, *values: object) -> bool:
        return bool(db.execute(f"SELECT 1 FROM {rows}", values).fetchone())

    def taken(column: str, value: str | None) -> bool:
        return exists(f"accounts WHERE {column} = ? AND id != ? AND NOT removed", value, theirs.id)

    row = db.execute("SELECT * FROM accounts WHERE id = ?", (theirs.id,)).fetchone()
    mine = AccountRow(*row) if row else theirs._replace(removed=True)
    copies = (theirs, mine) if theirs.changed > mine.changed else (mine, theirs)
    keys = [c.tenant for c in copies if exists("tenants WHERE id = ? AND NOT blocked", c.tenant)]
    if mine.removed:
        removed = theirs.removed or taken("name", mine.name) or taken("tenant", [*keys, None][0])
    else:
        removed, keys = copies[0].removed, [key for key in keys if not taken("tenant", key)]
    invites = [
        c.invite for c in copies if c.invite and not exists("used_invites WHERE id = ?", c.invite)
    ]
    merged = copies[0]._replace(
        name=mine.name,
        tenant=keys[0] if keys else None,
        invite=invites[0] if invites and not (keys or removed) else None,
        removed=removed,
    )
    if merged != row:
        db.execute("DELETE FROM accounts WHERE id = ?", (theirs.id,))
        db.execute("INSERT INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", merged)
    return not mine.removed, not removed
