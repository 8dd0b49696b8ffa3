import base64
import re
import stat
import time
from contextlib import suppress
from pathlib import Path

import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.files import read_json
from tests.support.appliance import Home, free_port


def key_path(appliance, name):
    return appliance.tenants.path / "tenants" / f"{name}.key"


def test_a_failed_onboarding_loses_neither_invite_nor_key(make_appliance, tmp_path):
    appliance = make_appliance().start()
    invite = appliance.invite("acme", "--plan", "gold")
    wrong = tmp_path / "wrong.toml"
    wrong.write_text(f'settings = ["sha256:{"0" * 64}"]\n' + appliance.policy.read_text())

    nobody = f"https://127.0.0.1:{free_port()}"
    assert "cannot reach" in appliance.run_onboard("acme", invite, url=nobody, status=1).stderr
    key = read_json(key_path(appliance, "acme"), KeyFile)
    assert "settings: exp" in appliance.run_onboard("acme", invite, policy=wrong, status=1).stderr
    for _ in range(2):  # the second time is as if the first answer had been lost
        appliance.run_onboard("acme", f" {invite[:70]}\r\n{invite[70:]}\n")

    after = read_json(key_path(appliance, "acme"), KeyFile)
    assert (after.identity, after.keys, after.url) == (key.identity, key.keys, appliance.url)
    assert stat.S_IMODE(key_path(appliance, "acme").stat().st_mode) == 0o600
    status = appliance.tenants.json("tenant", "status", "acme")
    assert (status["released"], status["plan"], status["id"]) == (True, "gold", key.tenant_id)


def test_invites_are_single_use_expiring_and_the_operators(appliance, tmp_path):
    used, brief = appliance.invite("first"), appliance.invite("late", "--ttl", "0.1s")
    appliance.run_onboard("first", used)
    rival = Home(tmp_path / "rival")
    rival.run("operator", "init")
    time.sleep(1.1)
    for invite, status, cause in [
        (used, 1, "has been used"),
        (brief, 1, "has expired"),
        (rival.run("operator", "invite", "x").stdout, 1, "not from this appliance's operator"),
        (appliance.invite("FIRST"), 1, "exists already"),
        (used[:50], 2, "no invite code"),
    ]:
        assert cause in appliance.run_onboard("second", invite, status=status).stderr
    assert "unknown here" in appliance.tenants.run("tenant", "release", "second", status=1).stderr
    appliance.run_onboard("second", appliance.invite("second"))


def memory_holds(pid, needles):
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        maps = Path(f"/proc/{pid}/maps").read_text()
        for start, end in re.findall(r"^(\w+)-(\w+) rw", maps, re.MULTILINE):
            with suppress(OSError):
                memory.seek(int(start, 16))
                region = memory.read(int(end, 16) - int(start, 16))
                if any(needle in region for needle in needles):
                    return True
    return False


def test_keys_reach_the_engine_but_neither_gateway_nor_disk(appliance, token):
    assert appliance.outcome(token) == "ok"
    keys = read_json(key_path(appliance, "regular"), KeyFile).keys
    spellings = [
        spelling
        for key in keys.model_dump().values()
        for spelling in (key, key.hex().encode(), base64.urlsafe_b64encode(key).rstrip(b"="))
    ]
    assert not any(appliance.files_holding(spelling) for spelling in spellings)
    assert appliance.files_holding(b"regular")  # control: the search does read the state

    master = appliance.pids("gateway")[-1]
    try:
        assert memory_holds(appliance.pids("engine")[-1], spellings)  # control
        (worker,) = Path(f"/proc/{master}/task/{master}/children").read_text().split()
    except PermissionError, FileNotFoundError:
        pytest.skip("this system does not let a test read its children's memory")
    for pid in (master, worker, appliance.pids("attester")[-1], appliance.process.pid):
        assert not memory_holds(pid, spellings)
