"""What each account has used, as totals for each of its users and each UTC hour.

Counts only grow, and each run of the gateway has rows of its own. So two copies of the state merge
exactly, whatever each has seen: of a row that both hold, the larger is the newer.
"""

import sqlite3

# Part of the state's schema.
TABLES = """
CREATE TABLE meters (
    id      INTEGER PRIMARY KEY,
    account TEXT NOT NULL,
    user    TEXT NOT NULL,
    label   TEXT,
    UNIQUE (account, user)
) STRICT;
CREATE TABLE usage (
    meter             INTEGER NOT NULL,
    hour              INTEGER NOT NULL,
    run               INTEGER NOT NULL,
    requests          INTEGER NOT NULL,
    completed         INTEGER NOT NULL,
    prompt_tokens     INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    PRIMARY KEY (meter, hour, run)
) STRICT, WITHOUT ROWID;
"""
COUNTS = ("requests", "completed", "prompt_tokens", "completion_tokens")

ADD_METER = """
INSERT INTO meters (account, user, label) VALUES (?, ?, ?)
ON CONFLICT DO UPDATE SET label = excluded.label WHERE label IS NULL AND excluded.label IS NOT NULL
"""
_ADD_ROW = """
INSERT INTO usage SELECT id, ?3, ?4, ?5, ?6, ?7, ?8 FROM meters WHERE account = ?1 AND user = ?2
ON CONFLICT DO UPDATE SET
"""
ADD_COUNTS = _ADD_ROW + ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
_KEEP_LARGER = _ADD_ROW + ", ".join(f"{name} = max({name}, excluded.{name})" for name in COUNTS)


def merge(db: sqlite3.Connection, backup: sqlite3.Connection) -> None:
    """Take in a backup's usage, within the caller's transaction. Nothing is counted twice."""
    db.executemany(ADD_METER, backup.execute("SELECT account, user, label FROM meters"))
    rows = f"SELECT account, user, hour, run, {', '.join(COUNTS)} FROM usage, meters ON id = meter"
    db.executemany(_KEEP_LARGER, backup.execute(rows))
