"""A backup, which also holds the state's second format and an encrypted adapter."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from keyturn.files import read_toml
from keyturn.gateway.accounts import listed
from keyturn.gateway.backups.checking import check
from keyturn.gateway.state import State
from keyturn.protocol.accounts import PlanBook
from tests.support.appliance import Home

V1, V4 = (Path(__file__).parent / name for name in ("v1", "v4"))


def standings(state):
    return [(each.name, each.status, each.plan) for each in listed(state, "name > ?", "")]


def test_a_stored_backup_restores(appliance, home):
    (home / "tenants").mkdir(parents=True)
    shutil.copy(V4 / "saved.key", home / "tenants")
    shutil.copy(appliance.home.path / "operator.key", home)
    machine, place = Home(home), ("--url", appliance.url, "--policy", appliance.policy)
    restored = machine.json("operator", "restore", V4 / "keyturn.backup", *place)
    assert restored["returned"] == ["saved", "saved-late", "saved-robbed"]

    (row,) = machine.json("tenant", "usage", "saved", "--period", "2027-01", *place)["usage"]
    assert (row["user"], row["requests"], row["total_tokens"]) == ("ann", 1, 4)
    machine.run("tenant", "release", "saved", *place)
    tokens = json.loads((V4 / "tokens.json").read_text())
    assert appliance.post(tokens["good"], model="tone").status_code == 200
    assert appliance.outcome(tokens["revoked"]) == "invalid_api_key"


def test_the_second_state_opens(tmp_path):
    with tarfile.open(V4 / "keyturn.backup") as backup:
        (tmp_path / "appliance.db").write_bytes(backup.extractfile("state.db").read())
    state = State(tmp_path)
    assert standings(state) == [
        ("saved", "active", "archived"),
        ("saved-late", "suspended", "default"),
        ("saved-robbed", "reinvited", "default"),
    ]
    assert [*state.db.execute("SELECT name FROM accounts WHERE removed")] == [("saved-gone",)]
    assert state.plan("archived") == read_toml(V4 / "plans.toml", PlanBook).root["archived"]


def test_the_first_state_becomes_one_that_a_restore_takes(tmp_path):
    with closing(sqlite3.connect(tmp_path / "appliance.db")) as database:
        database.executescript((V1 / "state.sql").read_text())
    state = State(tmp_path)
    assert standings(state) == [("acme", "active", "default")]
    check(state.db)
