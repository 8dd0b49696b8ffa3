"""`tenant rotate` and `tenant erase`, over the stub engine. Its `?` is a token without a key."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.client.tenant import Tenant
from tests.support.appliance import eventually, free_port


def seen(appliance, token):
    return appliance.post(token).json()


def handle(appliance, token):
    return seen(appliance, token)["body"]["vllm_xargs"]["keyturn_key"]


def open_stream(appliance, token, prompt, **fields):
    request = appliance.request(token, prompt=prompt, stream=True, **fields)
    return appliance.http.send(request, stream=True)


def last_error(stream):
    last = stream.read().rstrip().rpartition(b"data: ")[2]
    return json.loads(last)["error"]


def test_a_rotation_changes_the_cache_key_and_nothing_else(appliance):
    token = appliance.onboard("turner")
    before, old = appliance.tenants.key_file("turner").keys, seen(appliance, token)["body"]
    status = appliance.tenants.json("tenant", "rotate", "turner")
    assert (status["generation"], status["erased"], status["released"]) == (1, False, True)

    after, new = appliance.tenants.key_file("turner").keys, seen(appliance, token)
    assert after != before and after.with_cache_key(before.cache_key) == before
    assert new["body"]["cache_salt"] != old["cache_salt"]
    assert old["vllm_xargs"]["keyturn_key"] not in new["keys"]
    assert new["body"]["vllm_xargs"]["keyturn_key"] in new["keys"]


def test_an_erasure_lasts_until_a_release(appliance, token):
    own, tenants = appliance.onboard("leaver"), appliance.tenants
    old, cache_key = handle(appliance, own), tenants.key_file("leaver").keys.cache_key
    status = tenants.json("tenant", "erase", "leaver")
    assert (status["generation"], status["erased"], status["released"]) == (1, True, False)
    assert tenants.key_file("leaver").keys.cache_key != cache_key
    assert old not in seen(appliance, token)["keys"]

    assert "is erased" in tenants.run("tenant", "rotate", "leaver", status=1).stderr
    assert "erased       yes\ngeneration   1" in tenants.run("tenant", "status", "leaver").stdout
    refused = appliance.post(own)
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "key_not_released")
    assert "has erased its key" in refused.text

    assert not tenants.json("tenant", "release", "leaver")["erased"]
    assert handle(appliance, own) != old


@pytest.mark.parametrize("command", ["rotate", "erase"])
def test_requests_in_flight_end_before_their_key_and_alone(appliance, token, command):
    name = f"busy-{command}"
    own = appliance.onboard(name)
    queued = f"queued {handle(appliance, own)}"
    with (
        ThreadPoolExecutor() as pool,
        closing(open_stream(appliance, token, "endless")) as neighbour,
        closing(open_stream(appliance, own, "endless")) as running,
        closing(open_stream(appliance, own, "flood")) as unread,
    ):
        whole = pool.submit(appliance.post, own, prompt=queued)
        stream = pool.submit(appliance.post, own, prompt=queued, stream=True, max_tokens=0)
        eventually(lambda: seen(appliance, token)["running"] == 5)
        appliance.tenants.run("tenant", command, name)
        assert seen(appliance, token)["running"] == 1

        for ended in (running, unread):
            assert last_error(ended)["code"] == "key_not_released" and b"?" not in ended.content
        for answer in (whole.result(), stream.result()):
            if command == "rotate":
                assert answer.status_code == 200 and "error" not in answer.text
            else:
                assert answer.status_code == 503 and "has erased its key" in answer.text
        assert seen(appliance, token)["running"] == 1 and b'"x"' in next(neighbour.iter_bytes())
    eventually(lambda: seen(appliance, token)["running"] == 0)


def test_control_requests_that_are_not_ended_send_tokens_without_a_key(make_appliance):
    careless = make_appliance("requests_outlive_keys").start()
    with closing(open_stream(careless, careless.onboard("acme"), "endless")) as running:
        careless.tenants.run("tenant", "erase", "acme")
        assert any(b"?" in events for events in running.iter_bytes())


def test_new_requests_see_no_gap_even_if_a_poll_brings_the_rotation(appliance, monkeypatch):
    token, stop = appliance.onboard("steady"), threading.Event()
    monkeypatch.setenv("KEYTURN_HOME", str(appliance.tenants.path))

    def keep_asking():
        outcomes = set()
        while not stop.is_set():
            outcomes.add(appliance.outcome(token))
        return outcomes

    with ThreadPoolExecutor() as pool, closing(Tenant("steady")) as tenant:
        outcomes, handles = pool.submit(keep_asking), {handle(appliance, token)}
        try:
            for send in [tenant.release, tenant.visit] * 3:
                tenant.store.update(KeyFile.rotated)
                assert send().released
                handles.add(handle(appliance, token))
        finally:
            stop.set()
    assert outcomes.result() == {"ok"} and len(handles) == 7


def test_changes_made_apart_each_take_effect(appliance, tmp_path):
    token, first = appliance.onboard("twins"), appliance.tenants
    second, handles = first.copy(tmp_path / "copy"), [handle(appliance, token)]
    for home in (first, first, second):
        home.run("tenant", "rotate", "twins")
        handles.append(handle(appliance, token))
    assert len(set(handles)) == 4

    old_keys = first.key_file("twins").keys
    first.run("tenant", "release", "twins")  # it learns, and the cache stays
    assert handle(appliance, token) == handles[-1] and first.key_file("twins").keys != old_keys

    first.run("tenant", "erase", "twins")
    assert "is erased" in second.run("tenant", "rotate", "twins", status=1).stderr
    assert appliance.outcome(token) == "key_not_released"


@pytest.mark.parametrize("command", ["rotate", "erase"])
def test_a_change_that_cannot_be_sent_is_saved(appliance, token, command):
    name, nobody = f"offline-{command}", f"https://127.0.0.1:{free_port()}"
    old = handle(appliance, appliance.onboard(name))
    failed = appliance.tenants.run("tenant", command, name, "--url", nobody, status=1)
    assert "is saved" in failed.stderr and old in seen(appliance, token)["keys"]
    assert appliance.tenants.json("tenant", "status", name)["released"] is (command == "rotate")
    assert old not in seen(appliance, token)["keys"]


def test_an_agent_releases_no_erased_tenant_even_after_a_restart(make_appliance, tmp_path):
    """The control is the agent's other tenant, which it does release."""
    appliance = make_appliance().start()
    erased, kept = appliance.onboard("acme"), appliance.onboard("globex")
    copy, log = appliance.tenants.copy(tmp_path / "copy"), tmp_path / "agent.log"
    old_key = copy.key_file("acme").keys.cache_key
    appliance.tenants.run("tenant", "erase", "acme")
    appliance.restart()  # before the copy has heard

    copy.spawn("tenant", "agent", "acme", "globex", log=log)
    eventually(lambda: appliance.outcome(kept) == "ok" and "acme: erased" in log.read_text())
    time.sleep(1)  # another poll
    assert "has erased its key" in appliance.post(erased).text
    assert copy.key_file("acme").keys.cache_key != old_key

    appliance.tenants.run("tenant", "release", "acme")
    eventually(lambda: "acme: the key is released" in log.read_text())
    assert appliance.outcome(erased) == "ok"
