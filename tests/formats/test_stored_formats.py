"""Files that a release has written, which every later one must open. Their keys are throw-aways."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

V1 = Path(__file__).parent / "v1"


def test_version_1(make_appliance):
    appliance, tokens = make_appliance(), json.loads((V1 / "tokens.json").read_text())
    home, tenants = appliance.home.path, appliance.tenants
    for name in ("operator.key", "appliance.toml", "simulator.json"):
        shutil.copy(V1 / name, home)
    shutil.copytree(appliance.model, home / "m")
    (home / "state").mkdir()
    with closing(sqlite3.connect(home / "state" / "appliance.db")) as database:
        database.executescript((V1 / "state.sql").read_text())
    (tenants.path / "tenants").mkdir(parents=True)
    shutil.copy(V1 / "acme.key", tenants.path / "tenants")
    appliance.start()

    tenants.run(
        "verify", V1 / "evidence.json", "--policy", V1 / "policy.toml", "--at", "2027-01-02"
    )
    tenants.run("tenant", "release", "acme", "--url", appliance.url, "--policy", V1 / "policy.toml")
    outcomes = [appliance.outcome(tokens[name]) for name in ("good", "revoked", "ann")]
    assert outcomes == ["ok", "invalid_api_key", "invalid_api_key"]
    assert "has been used" in appliance.run_onboard("new", tokens["invite"], status=1).stderr
    assert appliance.outcome(appliance.onboard("new")) == "ok"
