"""The state's format, and the way to it from earlier ones."""

import sqlite3

from keyturn.errors import KeyturnError
from keyturn.gateway import usage

VERSION = 2
TABLES = """
CREATE TABLE accounts (
    id        TEXT PRIMARY KEY,
    name      TEXT NOT NULL COLLATE NOCASE,
    plan      TEXT NOT NULL COLLATE NOCASE,
    tenant    TEXT,
    invite    TEXT,
    suspended INTEGER NOT NULL DEFAULT 0,
    removed   INTEGER NOT NULL DEFAULT 0,
    changed   INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE UNIQUE INDEX accounts_by_name ON accounts (name) WHERE NOT removed;
CREATE UNIQUE INDEX accounts_by_tenant ON accounts (tenant) WHERE NOT removed;
CREATE TABLE tenants (
    id       TEXT PRIMARY KEY,
    identity BLOB NOT NULL,
    blocked  INTEGER NOT NULL DEFAULT 0,
    leaving  INTEGER NOT NULL DEFAULT 0,
    record   TEXT NOT NULL
) STRICT;
CREATE INDEX tenants_leaving ON tenants (id) WHERE leaving;
CREATE TABLE used_invites (id TEXT PRIMARY KEY) STRICT;
CREATE TABLE plans (name TEXT PRIMARY KEY, limits TEXT NOT NULL) STRICT;
"""
SCHEMA = f"{TABLES}{usage.TABLES};"

_FROM_VERSION = {
    0: SCHEMA,
    1: f"""
        ALTER TABLE tenants RENAME TO old_tenants;
        ALTER TABLE used_invites RENAME TO old_invites;
        {SCHEMA}
        INSERT INTO accounts (id, name, plan, tenant) SELECT id, name, plan, id FROM old_tenants;
        INSERT INTO tenants (id, identity, record) SELECT id, identity, record FROM old_tenants;
        INSERT INTO used_invites SELECT id FROM old_invites;
        DROP TABLE old_tenants;
        DROP TABLE old_invites;
    """,
}


def bring_up_to_date(db: sqlite3.Connection) -> None:
    """In one transaction, so that a crash leaves the earlier format whole."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version in _FROM_VERSION:
        with db:
            db.executescript(f"BEGIN; {_FROM_VERSION[version]} PRAGMA user_version = {VERSION};")
    elif version != VERSION:
        raise KeyturnError(f"it has format {version}, from a later release")
