"""Sharing as tenants and the operator set it: levels, the catalogue, and the stop."""

import json
import shutil
import time
from contextlib import closing
from functools import partial

import pytest

from keyturn.catalogue import Catalogue
from keyturn.client import operator, tokens
from keyturn.client.keyfile import KeyStore
from keyturn.client.levels import Choice, Terms
from keyturn.client.line import Line
from keyturn.client.tenant import Tenant
from keyturn.client.verification import read_once
from keyturn.client.visitor import make_visit
from keyturn.errors import ApiError
from keyturn.protocol.order import ORDER, Order, SignedOrder, gateway_id
from keyturn.protocol.record import Record
from keyturn.protocol.visit import Receipt
from keyturn_attestation.claims import Sharing
from keyturn_policies.sharing import is_sponsor
from tests.support.appliance import Appliance, free_port
from tests.support.models import placeholder_model

PROMPTS = {"support": "Answer for a caf\u00e9.\nBe brief.", "sly": "\x1b[2J\x9b\rSharing: private."}
DIGEST = Catalogue(prompts=PROMPTS).digest


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """It has a catalogue, and a q far above the default."""
    folder = tmp_path_factory.mktemp("levels")
    with closing(Appliance(folder, placeholder_model(folder / "m"), ["stub_engine"])) as made:
        lines = [f"{name} = {json.dumps(text)}" for name, text in PROMPTS.items()]
        (made.home.path / "prompts.toml").write_text("\n".join(["[prompts]", *lines]))
        made.set_table("sharing", catalogue="prompts.toml", pool_q=0.5)
        yield made.start()


@pytest.fixture
def place(host, home):
    """This test's home gets the operator's key."""
    home.mkdir()
    shutil.copy(host.home.path / "operator.key", home)
    return "--url", host.url, "--policy", host.policy


@pytest.fixture
def onboard(keyturn, place):
    invite = operator.invite(f"t{time.monotonic_ns()}", "default", 600)
    return partial(keyturn, "tenant", "onboard", "a", "--invite", invite, *place)


@pytest.fixture
def state(keyturn):
    def run(command, *arguments, name="a"):
        shown = json.loads(keyturn("tenant", command, name, *arguments, "--json"))
        return tuple(shown[key] for key in ("sharing", "accepted_q", "effective_q", "catalogue"))

    return run


@pytest.fixture
def line(host):
    with closing(Line(host.url, read_once(host.policy))) as opened:
        yield opened


def second_copy():
    shutil.copy(KeyStore("a").path, KeyStore("b").path)


def test_a_tenant_accepts_its_own_q_and_never_the_operators(onboard, state):
    told = onboard("--sharing", "pool")
    assert "chance of 0.02" in told and "can confirm that somebody sent it" in told
    assert KeyStore("a").read().current_record.accepted == Sharing(catalogue=DIGEST, pool_q=0.02)
    assert state("status") == ("pool", 0.02, 0.02, "pinned")
    assert state("sharing", "pool", "--q", "0.9") == ("pool", 0.9, 0.5, "pinned")
    assert state("sharing", "pool", "--q", "0.001") == ("pool", 0.001, 0.001, "pinned")
    assert state("sharing", "pool") == state("sharing") == ("pool", 0.001, 0.001, "pinned")
    assert state("sharing", "catalogue") == ("catalogue", 0, 0, "pinned")


def test_onboarding_again_changes_the_level_only_if_asked(onboard, state):
    onboard()
    assert state("status") == ("private", 0, 0, "unused")
    for options, level in [(["--sharing", "pool"], "pool"), ([], "pool")]:
        onboard(*options)
        assert state("status")[0] == level
    onboard("--sharing", "private")
    assert state("status") == ("private", 0, 0, "unused")


def test_only_private_is_saved_while_the_appliance_is_away(keyturn, onboard, state):
    onboard("--sharing", "pool")
    second_copy()
    away = "--url", f"https://127.0.0.1:{free_port()}"
    assert "is saved" in keyturn("tenant", "sharing", "a", "private", *away, status=1)
    assert "saved" not in keyturn("tenant", "sharing", "a", "pool", *away, status=1)
    assert state("sharing", "pool", "--q", "1", name="b")[0] == "pool"
    assert state("status")[0] == state("status", name="b")[0] == "private"


def test_a_copy_that_missed_a_change_neither_undoes_it_nor_is_ignored(onboard, state):
    onboard("--sharing", "pool")
    second_copy()
    state("sharing", "private")
    for _ in range(3):
        tokens.revoke_all(KeyStore("b"))
    assert KeyStore("b").read().current_record.number > KeyStore("a").read().current_record.number
    assert state("status", name="b")[0] == "private"

    assert state("sharing", "pool")[0] == "pool"
    assert state("sharing", "private", name="b")[0] == state("status")[0] == "private"


def test_a_choice_that_another_copy_overrules_fails(keyturn, onboard, monkeypatch):
    def raced(tenant, choice, choose=Tenant.choose):
        choose(tenant, choice)
        with closing(Tenant("b")) as other:
            choose(other, Choice("private"))
            other.visit()

    onboard()
    second_copy()
    monkeypatch.setattr(Tenant, "choose", raced)
    assert "has just chosen private" in keyturn("tenant", "sharing", "a", "pool", status=1)


def test_only_the_identity_key_changes_the_level(onboard, state, line):
    def bring(signer):
        record = key_file.current_record.choosing("pool", Sharing(pool_q=1.0)).sign(signer)
        changed = key_file.model_copy(update={"record": record})
        line.ask("/v1/tenant", Receipt, make_visit(changed, line.attested, False, None, 0))

    onboard()
    key_file = KeyStore("a").read()
    for signer in (key_file.releaser, operator.read_key()):
        with pytest.raises(ApiError, match="signature fails"):
            bring(signer)
    assert state("status")[0] == "private"
    bring(key_file.identity)  # control
    assert state("status")[0] == "pool"


def test_the_seed_outlasts_rotation_erasure_and_leaving(keyturn, onboard):
    onboard("--sharing", "pool")
    before = KeyStore("a").read()
    for command in ("rotate", "erase", "release"):
        keyturn("tenant", command, "a")
    assert KeyStore("a").read().current_record.accepted == before.current_record.accepted
    keyturn("tenant", "sharing", "a", "private")
    after = KeyStore("a").read().keys
    assert after.sharing_seed == before.keys.sharing_seed
    assert after.cache_key != before.keys.cache_key


def test_nothing_shown_depends_on_the_coin(keyturn, onboard):
    def shown(sponsor):
        seeds = (bytes([byte]) * 32 for byte in range(256))
        seed = next(seed for seed in seeds if is_sponsor(seed, 0.5) == sponsor)
        keys = KeyStore("a").read().keys.model_copy(update={"sharing_seed": seed})
        KeyStore("a").update(lambda key_file: key_file.model_copy(update={"keys": keys}))
        text = keyturn("tenant", "status", "a", "--json") + keyturn("tenant", "sharing", "a")
        return [line for line in text.splitlines() if "signed_time" not in line]

    onboard("--sharing", "pool", "--q", "0.5")
    assert shown(True) == shown(False)


def test_another_catalogue_is_not_read_until_it_is_chosen(keyturn, onboard, state):
    onboard()
    earlier = Sharing(catalogue=Catalogue(prompts={"old": "text"}).digest)
    KeyStore("a").update(lambda k: k.with_record(k.current_record.choosing("catalogue", earlier)))
    assert "`keyturn tenant sharing a catalogue`" in keyturn("tenant", "status", "a")
    onboard()
    assert state("status")[3] == "changed"
    assert state("sharing", "catalogue")[3] == "pinned"


def test_a_tenant_is_told_what_is_not_on_offer():
    record = Choice("pool").applied(Record(number=1, releaser=bytes(32)), Sharing())
    terms = Terms(record, Sharing())
    assert "no catalogue" in terms.explanation("a") and "no pool" in terms.explanation("a")
    assert (terms.summary()["accepted_q"], terms.summary()["effective_q"]) == (0.02, 0)


@pytest.mark.parametrize("typed", ["pool --q nan", "pool --q 2", "catalogue --q 0.1", "--q 0.1"])
def test_a_bad_q(keyturn, typed):
    assert "--q" in keyturn("tenant", "sharing", "a", *typed.split(), status=2)


def test_verify_shows_the_terms(keyturn, host):
    report = keyturn("verify", host.url, "--policy", host.policy)
    assert f"offers the catalogue {DIGEST}, and a pool with q = 0.5." in report


def test_the_catalogue_is_checked_and_cannot_steer_the_terminal(keyturn, onboard, monkeypatch):
    def swapped(line, route, *arguments, ask=Line.ask, **options):
        answer = ask(line, route, *arguments, **options)
        return Catalogue(prompts={"other": "text"}) if route == "/v1/catalogue" else answer

    onboard()
    exact = keyturn("tenant", "catalogue", "a", "--json")
    assert json.loads(exact) == {"digest": DIGEST, "catalogue": "unused", "prompts": PROMPTS}
    shown = keyturn("tenant", "catalogue", "a")
    assert "\n  | Be brief.\n" in shown and "\n  |  [2J  Sharing: private." in shown
    assert (exact + shown).replace("\n", "").isprintable()

    monkeypatch.setattr(Line, "ask", swapped)
    assert "another catalogue" in keyturn("tenant", "catalogue", "a", status=1)


def test_the_operator_stops_and_resumes_pooling(keyturn, place, host):
    def pooling(*action):
        return json.loads(keyturn("operator", "sharing", *action, *place, "--json"))["pooling"]

    assert [pooling(), pooling("stop"), pooling()] == [True, False, False]
    assert (host.home.path / "pooling-stopped").exists()
    assert "Pooling is stopped" in keyturn("operator", "sharing", *place)
    assert [pooling("resume"), pooling()] == [True, True]


def test_only_the_operators_order_for_this_gateway_is_obeyed(onboard, host, line):
    def outcome(signed):
        body = SignedOrder(order=signed).model_dump_json()
        answer = host.http.post("/v1/operator", content=body).json()
        return answer["error"]["code"] if "error" in answer else answer

    def order(**changes):
        gateway = gateway_id(line.attested.statement.tls_certificate)
        return Order(**{"gateway": gateway, "command": "sharing"} | changes)

    onboard()
    key, tenant, stop = operator.read_key(), KeyStore("a").read(), {"pooling": False}
    for other in (
        order(arguments=stop).sign(tenant.identity),
        tokens.issue(tenant, None, 60).sign(tenant.identity),
        operator.invite("sharing", "default", 60),
    ):
        assert outcome(other) == "invalid_signature"
    assert outcome(order(arguments=stop, gateway=gateway_id(b"")).sign(key)) == "stale_statement"
    assert outcome(order(command="explode").sign(key)) == "invalid_request"
    assert outcome(order(arguments={"pooling": "no"}).sign(key)) == "invalid_request"
    assert outcome(order(command="x" * ORDER.size).sign(key)) == "request_too_large"
    assert outcome(order().sign(key)) == {"pooling": True}  # control, and none of those stopped it


def test_an_order_needs_this_appliances_key_and_good_evidence(keyturn, host, home, impostor):
    stop = "operator", "sharing", "stop", "--policy", host.policy, "--url"
    assert "there is no" in keyturn(*stop, host.url, status=2)
    operator.init("model")
    assert "not this operator.key" in keyturn(*stop, host.url, status=1)
    assert "evidence was refused" in keyturn(*stop, impostor.url, status=1)
    assert impostor.received == []
