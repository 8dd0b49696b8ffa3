"""The operator's state, in SQLite. The host can edit it, so nothing here may open a cache.

A tenant is a key. An account is what the operator knows it by, and outlives it: `accounts.tenant`
is empty from a reinvite until `accounts.invite` is used. Neither is ever forgotten.
"""

import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from keyturn.errors import ApiError, KeyturnError
from keyturn.files import private_folder
from keyturn.gateway.tables import bring_up_to_date
from keyturn.protocol.invite import Invite
from keyturn.protocol.signing import tenant_id
from keyturn_policies.plans import DEFAULT, Plan


@dataclass(frozen=True, slots=True)
class Account:
    id: str  # usage is kept under it. It stays when the tenant gets a new key, or is removed.
    identity: bytes
    name: str
    plan: str
    suspended: bool


class State:
    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self.path, self._clock = folder / "appliance.db", clock
        self.revision = 0  # what was read of an account holds until this changes
        try:
            private_folder(folder)
            self.path.touch(0o600)
            # A wait for a lock would hold up every request, and with WAL no reader causes one.
            self.db = sqlite3.connect(self.path, timeout=0.05)
            self.db.execute("PRAGMA journal_mode = WAL")
            bring_up_to_date(self.db)
            self.reload()
        except (OSError, sqlite3.Error, KeyturnError, ValidationError) as error:
            raise KeyturnError(f"cannot use {self.path}: {error}") from None

    def account(self, tenant: str) -> Account | None:
        row = self.db.execute(
            "SELECT accounts.id, identity, name, plan, suspended FROM accounts JOIN tenants "
            "ON tenants.id = tenant WHERE tenant = ? AND NOT removed AND NOT blocked",
            (tenant,),
        ).fetchone()
        # A row whose key was swapped would let the host sign this tenant's tokens.
        if not row or tenant_id(row[1]) != tenant:
            return None
        return Account(row[0], row[1], row[2], row[3], bool(row[4]))

    def is_blocked(self, tenant: str) -> bool:
        query = "SELECT 1 FROM tenants WHERE id = ? AND blocked"
        return bool(self.db.execute(query, (tenant,)).fetchone())

    def plan(self, name: str) -> Plan:
        """Invites are signed offline, so they can name a plan that nobody has defined."""
        return self.plans.get(name.lower()) or self.plans[DEFAULT]

    def record(self, tenant: str) -> str:
        """The newest seen. It can hold a release back, but never admits a token."""
        query = "SELECT record FROM tenants WHERE id = ?"
        return str(self.db.execute(query, (tenant,)).fetchone()[0])

    def keep_record(self, tenant: str, record: str) -> None:
        with self.db:
            self.db.execute("UPDATE tenants SET record = ? WHERE id = ?", (record, tenant))

    def register(self, identity: bytes, invite: Invite, record: str) -> Account:
        """Use up the invite and add the tenant: both, or neither."""
        tenant = tenant_id(identity)
        if self.is_blocked(tenant):
            raise key_blocked()
        with self.db:
            if not self._wrote("INSERT OR IGNORE INTO used_invites VALUES (?)", invite.id):
                raise _invalid("This invite has been used or replaced. Ask for another.")
            if invite.account:
                self._take_over(invite.account, invite.id, tenant)
            elif not self._wrote(
                "INSERT OR IGNORE INTO accounts (id, name, plan, tenant) VALUES (?, ?, ?, ?)",
                *(secrets.token_hex(16), invite.name, invite.plan, tenant),
            ):
                raise ApiError(409, "name_taken", f"A tenant named {invite.name} exists already.")
            self.db.execute(  # a key that returns keeps its record, so that none older can follow
                "INSERT INTO tenants (id, identity, record) VALUES (?, ?, ?) "
                "ON CONFLICT DO UPDATE SET leaving = 0",
                (tenant, identity, record),
            )
        self.tenant_count += not invite.account
        account = self.account(tenant)
        assert account
        return account

    def suspend(self, names: Iterable[str], suspended: bool) -> None:
        with self._changing():
            for account in self._named(names):
                self._set(account, suspended=suspended)

    def assign(self, name: str, plan: str) -> None:
        if plan.lower() not in self.plans:
            known = ", ".join(sorted(self.plans))
            raise ApiError(404, "plan_not_found", f"There is no plan {plan}, only: {known}.")
        with self._changing():
            self._set(*self._named([name]), plan=plan.lower())

    def remove(self, names: Iterable[str]) -> None:
        with self._changing():
            for account in self._named(names):
                self._part_with_key(account, blocked=False)
                self._set(account, removed=True, invite=None)

    def reinvite(self, name: str, invite: str) -> str:
        """Block the account's key, and wait for whoever brings this invite. Gives the account."""
        with self._changing():
            (account,) = self._named([name])
            self._part_with_key(account, blocked=True)
            self._set(account, tenant=None, invite=invite)
        return account

    def define(self, plans: Mapping[str, Plan]) -> None:
        """Replace the plans. Were `default` reset by leaving it out, a typo could widen it."""
        in_use = self.db.execute("SELECT DISTINCT lower(plan) FROM accounts WHERE NOT removed")
        if lost := {plan for (plan,) in in_use} & self.plans.keys() - {DEFAULT, *plans}:
            message = f"Tenants are on {', '.join(sorted(lost))}. Keep it, or move them first."
            raise ApiError(409, "plan_in_use", message)
        with self._changing():
            self.db.execute("DELETE FROM plans WHERE name != ?", (DEFAULT,))
            rows = [(name, plan.model_dump_json()) for name, plan in plans.items()]
            self.db.executemany("INSERT OR REPLACE INTO plans VALUES (?, ?)", rows)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """One transaction. All greenlets share the connection, so nothing in it may yield."""
        with self.db:
            yield
        self.reload()

    def reload(self) -> None:
        self.revision += 1
        rows = self.db.execute("SELECT name, limits FROM plans")
        defined = {name: Plan.model_validate_json(limits) for name, limits in rows}
        self.plans = {DEFAULT: Plan()} | defined
        count = self.db.execute("SELECT count(*) FROM accounts WHERE NOT removed")
        (self.tenant_count,) = count.fetchone()

    def _named(self, names: Iterable[str]) -> list[str]:
        query = "SELECT id FROM accounts WHERE name = ? AND NOT removed"
        rows = {name: self.db.execute(query, (name,)).fetchone() for name in names}
        if unknown := [name for name, row in rows.items() if not row]:
            message = f"Nothing was changed. No tenant is named {', '.join(unknown[:5])}."
            raise ApiError(404, "tenant_not_found", message)
        return [account for (account,) in rows.values()]

    def _take_over(self, account: str, invite: str, tenant: str) -> None:
        query = "SELECT 1 FROM accounts WHERE id = ? AND invite = ?"
        if not self.db.execute(query, (account, invite)).fetchone():
            raise _invalid("No tenant here waits for this invite. Ask for another.")
        self._set(account, tenant=tenant, invite=None)

    def _part_with_key(self, account: str, *, blocked: bool) -> None:
        query = "SELECT tenant, invite FROM accounts WHERE id = ?"
        tenant, invite = self.db.execute(query, (account,)).fetchone()
        self._wrote("UPDATE tenants SET leaving = 1, blocked = ? WHERE id = ?", blocked, tenant)
        if invite:
            self._wrote("INSERT OR IGNORE INTO used_invites VALUES (?)", invite)

    def _set(self, account: str, **values: object) -> None:
        """`changed` tells a restore which of two copies is the later."""
        columns = "".join(f"{column} = ?, " for column in values)
        self._wrote(
            f"UPDATE accounts SET {columns} changed = max(changed + 1, ?) WHERE id = ?",
            *(*values.values(), int(self._clock() * 1000), account),
        )

    def _wrote(self, statement: str, *values: object) -> bool:
        return self.db.execute(statement, values).rowcount == 1


def key_blocked() -> ApiError:
    return ApiError(
        403,
        "key_blocked",
        "The operator has blocked this key for good. Move its key file away, and run "
        "`keyturn tenant onboard` with the new invite.",
    )


def _invalid(message: str) -> ApiError:
    return ApiError(403, "invalid_invite", message)
