"""Files that a release has written, which every later one must open. Their keys are throw-aways."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from keyturn.catalogue import read_catalogue
from keyturn.client.keyfile import KeyFile
from keyturn.files import read_json, read_toml
from keyturn.settings import Settings

V1 = Path(__file__).parent / "v1"
V1_1 = Path(__file__).parent / "v1.1"  # records have generations
V2 = Path(__file__).parent / "v2"  # evidence has collateral, and a signed release manifest
V3 = Path(__file__).parent / "v3"  # levels of sharing, a catalogue, and parking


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
    place = "--url", appliance.url, "--policy", V1 / "policy.toml"
    tenants.run("tenant", "release", "acme", *place)
    outcomes = [appliance.outcome(tokens[name]) for name in ("good", "revoked", "ann")]
    assert outcomes == ["ok", "invalid_api_key", "invalid_api_key"]
    assert "has been used" in appliance.run_onboard("new", tokens["invite"], status=1).stderr
    assert appliance.outcome(appliance.onboard("new")) == "ok"

    shutil.copy(V1_1 / "acme.key", tenants.path / "tenants")  # the same tenant, rotated and erased
    status = tenants.json("tenant", "status", "acme", *place)
    assert (status["generation"], status["erased"], status["released"]) == (2, True, False)
    tenants.run("tenant", "release", "acme", *place)
    assert [appliance.outcome(tokens[name]) for name in ("good", "revoked", "ann")] == outcomes


def test_version_2(make_appliance):
    appliance = make_appliance()
    for name in ("appliance.toml", "simulator.json"):
        shutil.copy(V2 / name, appliance.home.path)
    shutil.copytree(appliance.model, appliance.home.path / "m")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for source in ([appliance.start().url], [V2 / "evidence.json", "--at", "2027-01-04T15:00"]):
        result = appliance.tenants.json(
            "verify", *source, "--policy", V2 / "policy.toml", **ascii_locale
        )
        assert result["claims"]["release"] and {*result["unchecked"]} <= {"freshness", "tls key"}


def test_version_3():
    settings = read_toml(V3 / "appliance.toml", Settings).relative_to(V3)
    assert (settings.parking.tenant_mib, settings.parking.folder) == (64, V3 / "parked")
    assert (settings.sharing.pool_q, settings.sharing.sponsor_tokens) == (0.05, 2048)
    record = read_json(V3 / "acme.key", KeyFile).current_record
    assert (record.sharing, record.accepted.pool_q, len(record.choices)) == ("pool", 0.01, 2)
    assert record.accepted.catalogue == read_catalogue(settings.sharing.catalogue).digest


def test_a_stored_record_signs_to_the_same_text():
    """Otherwise two copies of a key file would keep replacing each other's record."""
    for folder in (V1, V1_1, V3):
        key_file = read_json(folder / "acme.key", KeyFile)
        assert key_file.with_record(key_file.current_record) == key_file
