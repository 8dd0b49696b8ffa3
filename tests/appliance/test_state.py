"""The accounts under any order of the operator's work, backups and restores among it."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from keyturn.errors import ApiError
from keyturn.gateway import departures
from keyturn.gateway.accounts import listed
from keyturn.gateway.backups.checking import check
from keyturn.gateway.backups.merging import merge
from keyturn.gateway.state import State
from keyturn.protocol.invite import Invite
from keyturn.protocol.signing import tenant_id
from keyturn.runtime import Runtime
from keyturn_policies.plans import Plan

KEYS = {tenant_id(bytes([number]) * 32): bytes([number]) * 32 for number in range(8)}
names, keys = st.sampled_from(["a", "A", "b"]), st.sampled_from(sorted(KEYS))


@dataclass
class Expected:
    name: str
    key: str | None
    plan: str = "default"
    suspended: bool = False
    removed: bool = False
    invite: str | None = None


def opened(folder, clock):
    state = State(folder, clock)
    state.db.execute("PRAGMA synchronous = OFF")
    return state


def restore(state, backup):
    check(backup)
    with state.db:
        merge(state.db, backup)
    state.reload()


def copy_of(state):
    state.db.backup(copy := sqlite3.connect(":memory:"))
    return copy


def view(state):
    blocked = {key for key in KEYS if state.is_blocked(key)}
    used = set(state.db.execute("SELECT id FROM used_invites"))
    return listed(state, "name > ?", ""), blocked, used


class Accounts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.ids = Path(tempfile.mkdtemp()), count()
        self.clock = count(1000, -1).__next__  # the host's, so it may well run backwards
        self.state = opened(self.folder, self.clock)
        self.state.define({"gold": Plan(weight=2)})
        self.accounts, self.blocked, self.leaving = {}, set(), set()
        self.invites, self.used, self.backups = [], set(), []

    def teardown(self):
        self.state.db.close()
        shutil.rmtree(self.folder)

    def live(self):
        return {id: account for id, account in self.accounts.items() if not account.removed}

    def named(self, name):
        return next((a for a in self.live().values() if a.name.lower() == name.lower()), None)

    def holder(self, key):
        return next((a for a in self.live().values() if key and a.key == key), None)

    def ordered(self, name, action):
        """The account that the order has changed, or a spare one if it rightly failed."""
        if account := self.named(name):
            action()
            return account
        with pytest.raises(ApiError, match="No tenant"):
            action()
        return Expected(name, None)

    def bring(self, invite, key):
        if self.holder(key):
            return
        waiting = self.accounts.get(invite.account)
        fits = waiting.invite == invite.id if waiting else not self.named(invite.name)
        if key in self.blocked or invite.id in self.used or not fits:
            with pytest.raises(ApiError):
                self.state.register(KEYS[key], invite, "")
            return
        account = self.state.register(KEYS[key], invite, "")
        self.used.add(invite.id)
        if waiting:
            assert account.id == invite.account
            waiting.key, waiting.invite = key, None
        else:
            assert account.id not in self.accounts
            self.accounts[account.id] = Expected(invite.name, key)

    @rule(name=names, key=keys)
    def onboard(self, name, key):
        self.invites.append(Invite(id=str(next(self.ids)), name=name, plan="default", exp=0))
        self.bring(self.invites[-1], key)

    @precondition(lambda self: self.invites)
    @rule(back=st.integers(1, 3), key=keys)
    def use_an_earlier_invite(self, back, key):
        self.bring(self.invites[-back:][0], key)

    @rule(name=names, suspended=st.booleans())
    def suspend(self, name, suspended):
        self.ordered(name, lambda: self.state.suspend([name], suspended)).suspended = suspended

    @rule(name=names, plan=st.sampled_from(["default", "gold"]))
    def assign(self, name, plan):
        self.ordered(name, lambda: self.state.assign(name, plan)).plan = plan

    @rule(name=names)
    def remove(self, name):
        account = self.ordered(name, lambda: self.state.remove([name]))
        account.removed, account.invite = True, None
        self.leaving.add(account.key)

    @rule(name=names)
    def reinvite(self, name):
        def action():
            account = self.state.reinvite(name, id)
            self.invites.append(Invite(id=id, name=name, plan="any", exp=0, account=account))

        id = str(next(self.ids))
        account = self.ordered(name, action)
        self.blocked.add(account.key)
        self.leaving.add(account.key)
        account.key, account.invite = None, id

    @rule()
    def restart(self):
        self.state.db.close()
        self.state = opened(self.folder, self.clock)

    @rule()
    def back_up(self):
        self.backups.append((copy_of(self.state), set(self.live())))

    @precondition(lambda self: self.backups)
    @rule(back=st.integers(1, 3))
    def restore(self, back):
        backup, its_accounts = self.backups[-back:][0]
        for account in sorted(map(self.accounts.get, its_accounts), key=lambda a: a.name.lower()):
            key = None if account.key in self.blocked else account.key
            if account.removed and not self.named(account.name) and not self.holder(key):
                account.removed, account.key = False, key
        restore(self.state, backup)

    @rule(back=st.integers(0, 3))
    def an_empty_or_older_disk_catches_up(self, back):
        with tempfile.TemporaryDirectory() as folder, closing(copy_of(self.state)) as backup:
            other = opened(Path(folder), self.clock)
            if back and self.backups:
                self.backups[-back:][0][0].backup(other.db)
            for _ in range(2):
                restore(other, backup)
                assert view(other) == view(self.state)
            other.db.close()

    @invariant()
    def each_key_opens_its_own_account_and_no_other(self):
        found = {
            account.id: Expected(account.name, key, account.plan, account.suspended)
            for key in KEYS
            if (account := self.state.account(key))
        }
        keyed = {id: replace(each, invite=None) for id, each in self.live().items() if each.key}
        assert found == keyed
        assert {key for key in KEYS if self.state.is_blocked(key)} == self.blocked - {None}

    @invariant()
    def nobody_is_forgotten(self):
        rows = set(self.state.db.execute("SELECT id, name, plan FROM accounts"))
        assert rows == {(id, each.name, each.plan) for id, each in self.accounts.items()}
        assert self.state.tenant_count == len(self.live())
        leaving = {key for (key,) in self.state.db.execute("SELECT id FROM tenants WHERE leaving")}
        assert leaving == {key for key in self.leaving if key and not self.holder(key)}


TestAccounts = Accounts.TestCase
TestAccounts.settings = settings(max_examples=60, stateful_step_count=50)


def test_a_disk_that_fails_clears_nobody_and_keeps_no_key_loaded(tmp_path, monkeypatch):
    state, runtime, evicted = State(tmp_path / "state"), Runtime(tmp_path), []
    monkeypatch.setattr(departures, "call", lambda _, route, *a, **k: evicted.append(route))
    for name, identity in zip("ab", KEYS.values(), strict=False):
        state.register(identity, Invite(id=name, name=name, plan="default", exp=0), "")
    state.remove("ab")
    runtime.adapters.symlink_to(runtime.adapters)
    assert not departures.Departures(runtime, state).finish() and len(evicted) == 2
    runtime.adapters.unlink()
    assert departures.Departures(runtime, state).finish()
