"""The operator's daily work, on a running appliance."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from keyturn.client import operator
from keyturn.client.tenant import Tenant
from keyturn.errors import ApiError
from keyturn.protocol.tokens import Token
from keyturn.protocol.visit import PLAN_HEADER
from tests.support.appliance import Appliance, eventually
from tests.support.models import placeholder_model
from tests.support.office import Office


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accounts")
    patches = "stub_engine", "departures.on_cue"
    with closing(Appliance(folder, placeholder_model(folder / "m"), patches)) as made:
        yield made.start()


@pytest.fixture
def office(host, keyturn, monkeypatch):
    return Office(host, keyturn, monkeypatch)


def refusal(action, *arguments):
    with pytest.raises(ApiError) as caught:
        action(*arguments)
    return caught.value.code


def last_error(response):
    return json.loads(response.read().strip().splitlines()[-1].removeprefix(b"data: "))["error"]


def test_a_suspension_stops_requests_and_streams_but_not_the_key_file(host, office):
    token, other = office.onboard("late"), office.onboard("prompt")
    stream = host.http.send(host.request(token, prompt="endless", stream=True), stream=True)
    assert "Suspended: LATE" in office.run("suspend", "LATE")
    assert last_error(stream)["code"] == "tenant_suspended"
    assert (host.post(token).status_code, host.outcome(other)) == (403, "ok")
    assert office.listed("late")["status"] == "suspended"

    with closing(Tenant("late")) as tenant:
        assert tenant.visit().suspended
        assert host.outcome(tenant.as_owner()[1]) == "tenant_suspended"
    office.keyturn("tenant", "revoke", "late", token)
    assert host.outcome(token) == "invalid_api_key"
    office.run("resume", "late")
    assert (host.outcome(token), host.outcome(office.token("late"))) == ("invalid_api_key", "ok")


@pytest.mark.parametrize("code", ["tenant_suspended", "invalid_api_key"])
def test_a_suspension_or_revocation_stops_an_answer_that_is_not_streamed(host, office, code):
    def running():
        return host.post(witness).json()["running"]

    token, witness = office.onboard(code), office.onboard(f"beside-{code}")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(host.post, token, prompt="busy")
        eventually(running)
        if code == "tenant_suspended":
            office.run("suspend", code)
        else:
            office.keyturn("tenant", "revoke", code, token)
        assert answer.result(timeout=5).json()["error"]["code"] == code
    eventually(lambda: not running())


def test_an_unknown_name_changes_nobody(host, office):
    token = office.onboard("bystander")
    for command in ("suspend", "remove"):
        assert "No tenant is named nobody" in office.run(command, "bystander", "nobody", status=1)
    assert "name is 1 to 64" in office.run("suspend", "a b", status=2)
    assert host.outcome(token) == "ok"


def test_plans_apply_at_once_and_no_slip_widens_one(host, office, tmp_path):
    def context():
        return json.loads(host.post(token).json()["headers"][PLAN_HEADER]).get("context")

    def define(text, status=0):
        file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return office.run("plans", file, status=status)

    file, token = tmp_path / "plans.toml", office.onboard("planned", "Gold")
    assert "Gold (undefined, so default applies)" in office.run("tenants")
    shown = define('[default]\ncontext = 1000\n[GOLD]\ncontext = 2000\n["v.2"]\nweight = 2')
    assert context() == 2000 and office.listed("planned")["plan_defined"]
    assert define(shown) == shown == office.run("plans")

    for text, status, cause in [
        ("[gold]\ncontxt = 5", 2, "gold.contxt: unknown key"),
        ("[gold]\ncontext = '5'", 2, "gold.context"),
        ("[gold]\nconcurrency = 0", 2, "gold.concurrency"),
        ("[plans.gold]\ncontext = 5", 2, "unknown key"),
        ("[gold]\ncontext = 5\n[Gold]", 2, "the same name"),
        ("context = 5", 2, "context"),
        ("", 2, "at least 1"),
        ("[glod]\ncontext = 5", 1, "Tenants are on gold"),
    ]:
        assert cause in define(text, status)
    assert "no plan glod" in office.run("plan", "planned", "glod", status=1)
    assert context() == 2000

    office.run("plan", "planned", "default")
    define("[defualt]\ncontext = 3000")
    assert context() == 1000
    assert office.json("plans")["plans"].keys() == {"default", "defualt"}


def test_removal_clears_the_tenant_away_and_blocks_neither_name_nor_key(host, office):
    token, witness = office.onboard("leaver"), office.onboard("stayer")
    files = [office.add_adapter(name) for name in ("leaver", "stayer")]
    account, keys = office.listed("leaver")["account"], office.keys(witness)
    stream = host.http.send(host.request(token, prompt="endless", stream=True), stream=True)

    assert office.json("remove", "leaver") == {"names": ["leaver"], "cleared": True}
    assert last_error(stream) and host.outcome(token) == "invalid_api_key"
    assert len(keys - office.keys(witness)) == 1
    assert [file.parent.exists() for file in files] == [False, True]
    assert office.listed("leaver") is None and office.requests("leaver") == [1]
    assert "was removed" in office.keyturn("tenant", "release", "leaver", status=1)

    office.onboard("leaver")
    assert host.outcome(token) == "ok" and office.listed("leaver")["account"] != account
    assert office.requests("leaver") == [1, 1] and not office.serves(token)
    office.add_adapter("leaver")
    assert office.serves(token)


def test_a_removal_that_the_engine_misses_is_finished_later(host, office):
    token, witness = office.onboard("lingerer"), office.onboard("watcher")
    file, keys, engine = office.add_adapter("lingerer"), office.keys(witness), host.pids("engine")
    (host.folder / "impatient").touch()
    with operator.Console(host.url, host.policy) as console:  # evidence needs the engine
        os.kill(engine[-1], signal.SIGSTOP)
        try:
            assert not console.remove(["lingerer"]).cleared
            assert host.outcome(token) == "invalid_api_key"
        finally:
            os.kill(engine[-1], signal.SIGCONT)
            (host.folder / "impatient").unlink()
    eventually(lambda: not file.exists())
    assert len(keys - office.keys(witness)) == 1


@pytest.mark.parametrize("defended", [True, False])
def test_a_release_that_overtakes_a_removal_leaves_no_key(host, office, defended):
    name, witness = f"racer-{defended}", office.onboard(f"judge-{defended}")
    keys, hold = office.keys(witness), host.folder / "hold"
    office.onboard(name)
    hold.write_text("")
    with ThreadPoolExecutor() as pool, closing(Tenant(name)) as tenant:
        release = pool.submit(refusal, tenant.release)
        eventually(hold.read_text)
        office.run("remove", name)
        if not defended:
            (host.folder / "careless").touch()
        hold.unlink()
        assert release.result() == "not_onboarded"
    (host.folder / "careless").unlink(missing_ok=True)
    assert (office.keys(witness) == keys) == defended


def test_a_reinvite_moves_the_account_and_blocks_the_key_across_restarts(host, office):
    stolen, witness = office.onboard("robbed", "silver"), office.onboard("onlooker")
    assert {host.outcome(stolen) for _ in range(20)} == {"ok"}
    before, keys = office.listed("robbed"), office.keys(witness)
    file = office.add_adapter("robbed")
    office.run("suspend", "robbed")

    first, second = (office.run("reinvite", "robbed").strip() for _ in range(2))
    assert {host.post(stolen).status_code for _ in range(20)} == {401}
    assert len(keys - office.keys(witness)) == 1 and not file.exists()
    host.restart()
    assert host.post(stolen).status_code == 401
    with closing(Tenant("robbed")) as thief:
        for invite in (None, second, operator.invite("alias", "default", 60)):
            assert refusal(thief.release, invite) == "key_blocked"
    assert refusal(office.join, "early", first) == "invalid_invite"
    assert refusal(office.join, "twin", operator.invite("robbed", "default", 60)) == "name_taken"

    token = office.join("heir", second)
    moved = {"id": Token.unverified(token).iss, "status": "suspended"}
    assert office.listed("robbed") == before | moved
    office.run("resume", "robbed")
    assert (host.outcome(token), host.outcome(stolen)) == ("ok", "invalid_api_key")
    assert office.requests("robbed") == [21] and not office.serves(token)
    assert (
        json.loads(office.keyturn("tenant", "usage", "heir", "--json"))["total"]["requests"] == 21
    )
    assert refusal(office.join, "second-heir", second) == "invalid_invite"


def test_a_stranger_learns_no_more_from_a_blocked_or_removed_key_than_from_a_made_up_one(
    host, office
):
    gone = [office.onboard("blocked"), office.onboard("dropped")]
    office.run("reinvite", "blocked")
    office.run("remove", "dropped")
    assert len({host.post(token).text for token in (*gone, "made-up")}) == 1
