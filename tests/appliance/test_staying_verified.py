"""Clients that run for long: they follow the policy file, verify daily, and keep the evidence."""

import json
import os
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import httpx2
import jwt
import pytest

from keyturn import http_client
from keyturn.client import operator, verification
from keyturn.client.keeper import Keeper
from keyturn.client.keyfile import KeyFile
from keyturn.client.tenant import Tenant
from keyturn.client.transport import Transport
from keyturn.errors import AttestationRefused, InputError
from tests.support.appliance import Home, answers, eventually, free_port
from tests.support.impostor import MODEL, evidence, policy_text

OTHER_MODEL = MODEL.replace("11", "12")


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.toml").write_text(policy_text())
    return tmp_path / "policy.toml"


@pytest.fixture
def tenant(impostor, policy):
    operator.init("model")
    tenant = Tenant("a", impostor.url, policy)
    tenant.onboard(operator.invite("a", "default", 60))
    return tenant


@pytest.fixture(params=["agent", "client"])
def send(request, impostor, policy):
    if request.param == "agent":
        yield request.getfixturevalue("tenant").visit
    else:
        with http_client(impostor.url, policy=policy) as http:
            yield lambda: http.get("/v1/models")


def test_a_verdict_lasts_a_day(send, impostor, monkeypatch):
    def at_hour(hour):
        clock = SimpleNamespace(time=lambda: time.time() + hour * 3600, monotonic=time.monotonic)
        monkeypatch.setattr(verification, "time", clock)
        before = impostor.challenges
        send()
        return impostor.challenges - before

    send()
    assert [at_hour(hour) for hour in (23, 25, 26)] == [0, 1, 0]
    impostor.answer = lambda challenge: impostor.evidence(challenge, model=OTHER_MODEL)
    assert at_hour(48) == 0  # the control: until the day is over, the change goes unnoticed
    sent = len(impostor.received)
    for hour in (50, 50, 0):  # a clock that is set back must not stretch the day
        with pytest.raises(AttestationRefused, match="model"):
            at_hour(hour)
    assert len(impostor.received) == sent


def test_an_agent_follows_its_policy_file(tenant, impostor, policy):
    sent = len(impostor.received)
    policy.write_text(policy_text().replace(MODEL, OTHER_MODEL))
    with pytest.raises(AttestationRefused, match="model"):
        tenant.visit()
    assert len(impostor.received) == sent
    policy.write_text(policy_text())
    assert tenant.visit().released


def while_it_stalls(impostor, action):
    impostor.answer = lambda challenge: (action(), impostor.evidence(challenge))[1]


def test_a_policy_that_changes_while_the_server_stalls_counts(tenant, impostor, policy):
    proxied = Transport(impostor.url, verification.reread(policy))
    request = httpx2.Request("GET", f"{impostor.url}/v1/models")
    for send in (tenant.release, lambda: proxied.handle_request(request)):
        policy.write_text(policy_text())
        sent = len(impostor.received)
        while_it_stalls(
            impostor, lambda: policy.write_text(policy_text().replace(MODEL, OTHER_MODEL))
        )
        with pytest.raises(AttestationRefused, match="model"):
            send()
        assert len(impostor.received) == sent


@pytest.mark.parametrize("erased", [False, True])
def test_an_erasure_while_the_server_stalls_keeps_the_keys_at_home(tenant, impostor, erased):
    while_it_stalls(impostor, lambda: erased and tenant.store.update(KeyFile.erased))
    tenant.release()
    proof = json.loads(impostor.received[-1].rpartition(b"\n")[2])["proof"]
    assert bool(jwt.decode(proof, options={"verify_signature": False}).get("sealed_keys")) != erased


def test_a_policy_in_a_pipe_is_read_once(tenant):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(policy_text())
    with os.fdopen(reading):
        tenant.policy = Path(f"/dev/fd/{reading}")
        assert tenant.release().released and tenant.release().released


def test_a_proxy_follows_its_policy_file_and_keeps_evidence(impostor, policy, tmp_path):
    home, port, kept = Home(tmp_path), free_port(), tmp_path / "kept"
    place = "--url", impostor.url, "--policy", policy, "--port", port, "--keep-evidence", kept
    home.spawn("proxy", *place, log=tmp_path / "proxy.log")

    def outcome():
        sent, reply = len(impostor.received), httpx2.get(f"http://127.0.0.1:{port}/v1/models")
        assert len(impostor.received) - sent == (reply.status_code == 200)
        return reply.json().get("error", {}).get("message", "ok")

    try:
        eventually(lambda: answers(f"http://127.0.0.1:{port}"))
        assert (outcome(), outcome(), impostor.challenges) == ("ok", "ok", 1)
        policy.write_text(policy_text().replace(MODEL, OTHER_MODEL))
        assert all("model: expected" in outcome() for _ in range(3))
        policy.write_text("images = [")
        assert "not valid TOML" in outcome()
        policy.write_text(policy_text())
        assert outcome() == "ok"
    finally:
        home.close()
    files = {path.name.split("-")[1]: path for path in kept.iterdir()}
    assert len(list(kept.iterdir())) == 2 and files.keys() == {"accepted", "refused"}
    when = files["accepted"].name.split("-")[0]
    home.run("verify", files["accepted"], "--policy", policy, "--at", when)


def test_an_agent_keeps_evidence(tenant, home, tmp_path):
    tenants, kept = Home(home), tmp_path / "kept"
    tenants.spawn("tenant", "agent", "a", "--keep-evidence", kept, log=tmp_path / "agent.log")
    try:
        eventually(lambda: list(kept.glob("a/*-accepted-*.json")))
    finally:
        tenants.close()


def test_nothing_is_sent_if_the_evidence_cannot_be_kept(tenant, impostor, tmp_path):
    tenant.keeper, sent = Keeper(tmp_path / "kept"), len(impostor.received)
    shutil.rmtree(tmp_path / "kept")
    (tmp_path / "kept").touch()
    with pytest.raises(AttestationRefused, match="keeping the evidence"):
        tenant.release()
    assert len(impostor.received) == sent
    with pytest.raises(InputError, match="no writable folder"):
        Keeper(tmp_path / "kept")


def test_each_accepted_statement_is_kept_once(tmp_path):
    keeper, first, second = Keeper(tmp_path), evidence(), evidence()
    for each in (first, first.model_copy(update={"challenge": bytes(32)}), second):
        keeper.keep(each, accepted=True)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_policy_from_the_environment_adds_no_roots(impostor, keyturn, monkeypatch):
    monkeypatch.setenv("KEYTURN_POLICY", policy_text())
    assert "Accepted" in keyturn("verify", impostor.url)
    monkeypatch.delenv("KEYTURN_ALLOW_SIMULATED")
    assert "KEYTURN_ALLOW_SIMULATED" in keyturn("verify", impostor.url, status=1)
    with http_client(impostor.url) as http, pytest.raises(AttestationRefused, match="roots"):
        http.get("/v1/models")
    assert impostor.received == []


@pytest.mark.parametrize("pin", ["images", "models", "operators"])
def test_arbitrary_or_missing_reference_values_never_pass(impostor, policy, keyturn, pin):
    assert "Accepted" in keyturn("verify", impostor.url, "--policy", policy)
    (line,) = (each for each in policy_text().split("\n") if each.startswith(pin))
    changed = line[:-3] + ("1" if line[-3] == "0" else "0") + line[-2:]
    for text, status in (changed, 1), (f"{pin} = []", 2), ("", 2):
        policy.write_text(policy_text().replace(line, text))
        shown = keyturn("verify", impostor.url, "--policy", policy, status=status)
        assert "Accepted" not in shown
        assert re.search(f"FAIL +{pin[:-1]} " if status == 1 else f"{pin}: ", shown)
