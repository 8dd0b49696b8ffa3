import os
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keyturn.client.verification import attest, read_once
from keyturn.client.visitor import make_visit
from tests.support.appliance import answers, eventually


def test_a_restart_needs_a_release_and_a_new_gateway_does_not(make_appliance):
    appliance = make_appliance().start()
    token = appliance.onboard("acme")
    appliance.kill("gateway")
    assert appliance.outcome(token) == "ok"

    for restart in (appliance.restart, lambda: appliance.kill("engine")):
        restart()
        appliance.wait_until_healthy()
        response = appliance.post(token)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "key_not_released")
        assert appliance.tenants.json("tenant", "status", "acme")["released"] is False
        assert appliance.outcome(token) == "key_not_released"
        appliance.tenants.run("tenant", "release", "acme")
        assert appliance.outcome(token) == "ok"


def test_a_token_in_use_is_refused_from_its_revocation_on(make_appliance):
    def outcomes(token):
        with ThreadPoolExecutor(20) as pool:
            return set(pool.map(appliance.outcome, [token] * 20))

    appliance = make_appliance().start()
    token, other = appliance.onboard("acme"), appliance.tenants.token("acme")
    assert outcomes(token) == {"ok"}
    appliance.tenants.run("tenant", "revoke", "acme", token)
    assert outcomes(token) == {"invalid_api_key"}
    appliance.restart()
    assert (outcomes(token), outcomes(other)) == ({"invalid_api_key"}, {"key_not_released"})
    appliance.tenants.run("tenant", "release", "acme")
    assert (outcomes(token), outcomes(other)) == ({"invalid_api_key"}, {"ok"})


@pytest.mark.parametrize(
    ("patches", "outcome"), [((), "key_not_released"), (["lasting_release_key"], "ok")]
)
def test_a_captured_release_is_useless_after_a_restart(make_appliance, patches, outcome):
    appliance = make_appliance(*patches).start()
    token = appliance.onboard("acme")
    attested = attest(appliance.url, read_once(appliance.policy))
    visit = make_visit(appliance.tenants.key_file("acme"), attested, True, None, time.time())
    assert appliance.http.post("/v1/tenant", content=visit.model_dump_json()).status_code == 200

    appliance.kill("engine")  # the gateway and its TLS key stay, which is the harder case
    appliance.wait_until_healthy()
    appliance.http.post("/v1/tenant", content=visit.model_dump_json())
    assert appliance.outcome(token) == outcome


@pytest.mark.parametrize(
    ("agent_was_running", "outcome"), [(True, "invalid_api_key"), (False, "ok")]
)
def test_restoring_the_state_revives_no_token(make_appliance, tmp_path, agent_was_running, outcome):
    """The control is a copy that never heard of the revocation: it does bring the token back."""
    appliance = make_appliance().start()
    revoked, good = appliance.onboard("acme"), appliance.tenants.token("acme")
    copy, state = appliance.tenants.copy(tmp_path / "copy"), appliance.home.path / "state"
    shutil.copytree(state, tmp_path / "backup")

    def start_agent():
        return copy.spawn("tenant", "agent", "acme", log=tmp_path / "agent.log")

    agent = start_agent() if agent_was_running else None
    appliance.tenants.run("tenant", "revoke", "acme", revoked)
    if agent:
        eventually(
            lambda: copy.key_file("acme").record == appliance.tenants.key_file("acme").record
        )
    appliance.stop()
    shutil.rmtree(state)
    shutil.copytree(tmp_path / "backup", state)
    appliance.start()
    agent = agent or start_agent()

    eventually(lambda: appliance.outcome(good) == "ok")
    assert appliance.outcome(revoked) == outcome
    agent.terminate()
    assert agent.wait(10) == 0


@pytest.mark.parametrize(
    ("patches", "outcome"), [((), "invalid_api_key"), (["no_record_on_disk"], "ok")]
)
def test_a_crash_before_a_copy_has_heard_revives_no_token(
    make_appliance, tmp_path, patches, outcome
):
    appliance = make_appliance(*patches).start()
    revoked = appliance.onboard("acme")
    copy = appliance.tenants.copy(tmp_path / "copy")
    appliance.tenants.run("tenant", "revoke", "acme", revoked)
    appliance.restart()
    copy.run("tenant", "release", "acme")
    assert appliance.outcome(revoked) == outcome


def test_revocations_made_apart_all_hold(make_appliance, tmp_path):
    appliance = make_appliance().start()
    tokens = [appliance.onboard("acme"), *(appliance.tenants.token("acme") for _ in range(3))]
    copy = appliance.tenants.copy(tmp_path / "copy")
    appliance.tenants.run("tenant", "revoke", "acme", tokens[0])
    appliance.stop()
    for token in tokens[1:3]:
        assert "is saved" in copy.run("tenant", "revoke", "acme", token, status=1).stderr
    appliance.start()
    copy.run("tenant", "release", "acme")
    assert [appliance.outcome(token) for token in tokens] == ["invalid_api_key"] * 3 + ["ok"]


def test_a_damaged_record_on_disk_is_replaced(make_appliance):
    appliance = make_appliance().start()
    token = appliance.onboard("acme")
    with sqlite3.connect(appliance.home.path / "state" / "appliance.db") as database:
        database.execute("UPDATE tenants SET record = 'damaged'")
    appliance.tenants.run("tenant", "release", "acme")
    assert appliance.outcome(token) == "ok"


def test_an_agent_releases_to_no_other_model(make_appliance, tmp_path):
    appliance = make_appliance().start()
    appliance.onboard("acme")
    log = tmp_path / "agent.log"
    appliance.tenants.spawn("tenant", "agent", "acme", log=log)
    appliance.stop()
    (appliance.model / "model.safetensors").write_bytes(b"other weights")
    appliance.start()
    eventually(lambda: "model: expected" in log.read_text())

    def released():
        new_policy = appliance.home.path / "simulated-policy.toml"
        return appliance.tenants.json("tenant", "status", "acme", "--policy", new_policy)[
            "released"
        ]

    assert not released()
    shutil.copy(appliance.home.path / "simulated-policy.toml", appliance.policy)  # control
    eventually(released)


def test_a_model_swapped_under_a_restarting_engine_gets_no_evidence(make_appliance):
    appliance = make_appliance().start()
    weights = appliance.model / "model.safetensors"
    genuine = weights.read_bytes()
    weights.write_bytes(b"other weights")
    appliance.kill("engine")
    weights.write_bytes(genuine)  # put back before anyone asks
    eventually(lambda: not answers(appliance.url) and "files have changed" in appliance.log)
    appliance.tenants.run("verify", appliance.url, "--policy", appliance.policy, status=1)


def test_a_stop_lets_a_running_request_finish(make_appliance):
    appliance = make_appliance().start()
    token = appliance.onboard("acme")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(appliance.post, token, prompt="slow")
        time.sleep(1)
        appliance.stop()
        assert answer.result().status_code == 200


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("ending", ["term", "kill", "attester"])
def test_no_process_outlives_the_appliance(make_appliance, ending):
    appliance = make_appliance().start()
    assert appliance.outcome(appliance.onboard("acme")) == "ok"  # leaves an idle connection
    (runtime,) = appliance.temporary.iterdir()
    assert runtime.stat().st_mode & 0o777 == 0o700 and (runtime / "engine/socket").is_socket()
    pids = [appliance.pids(part)[0] for part in ("attester", "engine", "gateway")]

    target = pids[0] if ending == "attester" else appliance.process.pid
    os.kill(target, signal.SIGTERM if ending == "term" else signal.SIGKILL)
    assert appliance.process.wait(20) == {"term": 0, "kill": -9, "attester": 1}[ending]
    eventually(lambda: not any(map(is_running, pids)), 20)
    assert ending == "kill" or not runtime.exists()


def test_a_stop_signal_is_not_lost_wherever_it_lands(make_appliance):
    appliance = make_appliance("signal_in_a_finaliser").start()
    (appliance.folder / "cue").touch()
    assert appliance.process.wait(30) == 0, appliance.log


def test_nor_while_the_gateways_worker_starts(make_appliance):
    appliance = make_appliance("slow_worker")
    appliance.launch()
    eventually((appliance.folder / "cue").exists)
    appliance.process.terminate()
    assert appliance.process.wait(20) == 0, appliance.log
