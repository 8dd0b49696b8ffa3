"""A backup's state may have been anywhere, so nothing in it is taken on trust."""

import re
import sqlite3
from contextlib import closing

from pydantic import TypeAdapter

from keyturn.gateway import tables, usage
from keyturn.gateway.backups.merging import AccountRow
from keyturn.protocol.accounts import PlanBook
from keyturn.protocol.backup import invalid_backup
from keyturn.protocol.signing import tenant_id
from keyturn_policies.plans import Plan


def check(backup: sqlite3.Connection) -> None:
    """No query runs on it before its schema is known to be ours, without a view or a trigger."""
    try:
        backup.execute("PRAGMA trusted_schema = OFF")
        backup.execute("PRAGMA cell_size_check = ON")
        if backup.execute("PRAGMA user_version").fetchone()[0] > tables.VERSION:
            raise invalid_backup("its state is from a later release")
        with closing(sqlite3.connect(":memory:")) as model:
            tables.bring_up_to_date(model)
            if _schema(backup) != _schema(model):
                raise invalid_backup("its state has other tables than keyturn's")
        if backup.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise invalid_backup("its state is damaged")
        _check_rows(backup)
    except sqlite3.Error, ValueError:
        raise invalid_backup("its state is damaged") from None


def _schema(db: sqlite3.Connection) -> set[tuple[str, ...]]:
    rows = db.execute("SELECT type, name, tbl_name, coalesce(sql, '') FROM sqlite_schema")
    return {(*names, re.sub(r"\s+", " ", sql)) for *names, sql in rows}


def _check_rows(backup: sqlite3.Connection) -> None:
    account = TypeAdapter(AccountRow)
    for row in backup.execute("SELECT * FROM accounts"):
        account.validate_python(row)
    for name, limits in backup.execute("SELECT * FROM plans"):
        if name not in PlanBook({name: Plan.model_validate_json(limits)}).root:
            raise ValueError
    for tenant, identity, _ in backup.execute("SELECT id, identity, record FROM tenants"):
        if tenant_id(identity) != tenant or len(identity) != 32:
            raise ValueError
    for table in ("used_invites", "meters"):
        for _ in backup.execute(f"SELECT * FROM {table}"):  # text that is not UTF-8 raises
            pass
    counts = ", ".join(usage.COUNTS)
    absurd = f"min(hour, {counts}) < 0 OR hour > 1 << 24 OR max({counts}) > 1 << 44"
    if backup.execute(f"SELECT 1 FROM usage WHERE {absurd}").fetchone():
        raise ValueError
