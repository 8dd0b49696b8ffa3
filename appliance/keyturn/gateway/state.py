"""The operator's state, in SQLite. The host can edit it, so nothing here may open a cache."""

import sqlite3
from dataclasses import dataclass
from pathlib import Path

from keyturn.errors import ApiError, KeyturnError
from keyturn.files import private_folder
from keyturn.protocol.invite import Invite
from keyturn.protocol.signing import tenant_id
from keyturn_policies.plans import Plan

VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE tenants (
    id       TEXT PRIMARY KEY,
    identity BLOB NOT NULL,
    name     TEXT NOT NULL UNIQUE COLLATE NOCASE,
    plan     TEXT NOT NULL,
    record   TEXT NOT NULL
) STRICT;
CREATE TABLE used_invites (id TEXT PRIMARY KEY) STRICT;
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Account:
    id: str  # usage is kept under it. It stays when the tenant gets a new key, or is removed.
    identity: bytes
    name: str
    plan: str
    record: str  # the newest seen. It can hold a release back, but never admits a token.


class State:
    def __init__(self, folder: Path) -> None:
        path = private_folder(folder) / "appliance.db"
        path.touch(0o600)
        try:
            # A wait for a lock would hold up every request, and with WAL no reader causes one.
            self.db = sqlite3.connect(path, timeout=0.05)
            self.db.execute("PRAGMA journal_mode = WAL")
            (version,) = self.db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self.db.executescript(SCHEMA)
            elif version != VERSION:
                raise KeyturnError(f"{path} has format {version}, from a later release")
            (self.tenant_count,) = self.db.execute("SELECT count(*) FROM tenants").fetchone()
        except sqlite3.Error as error:
            raise KeyturnError(f"cannot use {path}: {error}") from None

    def account(self, tenant: str) -> Account | None:
        row = self.db.execute(
            "SELECT id, identity, name, plan, record FROM tenants WHERE id = ?", (tenant,)
        ).fetchone()
        # A row whose key was swapped would let the host sign this tenant's tokens.
        return Account(*row) if row and tenant_id(row[1]) == tenant else None

    def plan(self, name: str) -> Plan:
        return Plan()

    def labels(self) -> dict[str, tuple[str, str]]:
        """The name and plan of each account, by id. Removed ones are among them."""
        rows = self.db.execute("SELECT id, name, plan FROM tenants")
        return {account: (name, plan) for account, name, plan in rows}

    def register(self, identity: bytes, invite: Invite, record: str) -> Account:
        """Use up the invite and add the tenant: both, or neither."""
        with self.db:
            if not self._insert("used_invites", invite.id):
                raise ApiError(403, "invalid_invite", "This invite has been used. Ask for another.")
            row = tenant_id(identity), identity, invite.name, invite.plan, record
            if not self._insert("tenants", *row):
                raise ApiError(409, "name_taken", f"A tenant named {invite.name} exists already.")
        self.tenant_count += 1
        return Account(*row)

    def keep_record(self, tenant: str, record: str) -> None:
        with self.db:
            self.db.execute("UPDATE tenants SET record = ? WHERE id = ?", (record, tenant))

    def _insert(self, table: str, *row: object) -> bool:
        places = ", ".join("?" * len(row))
        cursor = self.db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({places})", row)
        return cursor.rowcount == 1
