import json
import sqlite3
import string
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.client.operator import OperatorKey
from keyturn.client.verification import attest, read_once
from keyturn.client.visitor import make_visit
from keyturn.errors import ApiError
from keyturn.files import read_json
from keyturn.gateway.access import Access
from keyturn.gateway.state import State
from keyturn.protocol.invite import Invite
from keyturn.protocol.record import MAX_REVOCATIONS, Revocations
from keyturn.protocol.signing import public_key
from keyturn.protocol.tokens import Token
from keyturn.protocol.visit import Standing


def key_file(appliance, name):
    return read_json(appliance.tenants.path / "tenants" / f"{name}.key", KeyFile)


def bad_tokens(appliance):
    claims = Token.unverified(appliance.onboard("victim"))
    appliance.onboard("neighbour")
    victim, neighbour = key_file(appliance, "victim"), key_file(appliance, "neighbour")
    operator = read_json(appliance.home.path / "operator.key", OperatorKey)
    revoked = appliance.tenants.token("victim")
    appliance.tenants.run("tenant", "revoke", "victim", revoked)
    return {
        "expired": claims.model_copy(update={"exp": int(time.time())}).sign(victim.identity),
        "revoked": revoked,
        "unsigned": jwt.encode(claims.model_dump(), None, "none"),
        "keyed with the public key": jwt.encode(claims.model_dump(), public_key(victim.identity)),
        "signed by the operator": claims.sign(operator.key),
        "signed by another tenant": claims.sign(neighbour.identity),
        "signed by the release key": claims.sign(victim.releaser),
    }


def statuses(appliance, token):
    listing = appliance.http.get("/v1/models", headers={"authorization": f"Bearer {token}"})
    posts = (appliance.post(token, route) for route in ("/v1/completions", "/v1/chat/completions"))
    return {response.status_code for response in (listing, *posts)}


def test_bad_tokens_open_nothing(appliance):
    for kind, bad in bad_tokens(appliance).items():
        assert statuses(appliance, bad) == {401}, kind
    assert statuses(appliance, appliance.tenants.token("victim")) == {200}


def test_control_they_all_open_a_gateway_that_does_not_check(make_appliance):
    careless = make_appliance("no_token_checks").start()
    for kind, bad in bad_tokens(careless).items():
        assert statuses(careless, bad) == {200}, kind


def test_made_up_and_mistyped_tokens_get_the_same_plain_refusal(appliance, token):
    endings = set(string.ascii_letters + string.digits + "-_") - {token[-1]}
    stranger = Token.issue(bytes(32), None, 60, int(time.time() * 1000)).sign(bytes(32))
    others = ["sk-made-up", "a.b.c", stranger, key_file(appliance, "regular").record]
    replies = [appliance.post(bad) for bad in [*others, *(token[:-1] + end for end in endings)]]
    for bad in others[0], token[:-1] + min(endings):
        replies.append(appliance.http.get("/v1/models", headers={"authorization": f"Bearer {bad}"}))
    assert {(reply.status_code, reply.text) for reply in replies} == {(401, replies[0].text)}
    assert replies[0].json()["error"]["message"].startswith("The token is not valid.")
    assert not any(appliance.files_holding(text.encode()) for text in (others[0], token[:-1]))


def test_each_tenant_and_user_has_a_partition_that_callers_cannot_choose(appliance, token):
    def partition(token, **options):
        return appliance.post(token, **options).json()["body"]["cache_salt"]

    def user(name):
        return appliance.tenants.token("regular", "--user", name)

    other = appliance.onboard("other")
    assert len({partition(each) for each in (token, other, user("ann"), user("bob"))}) == 4
    assert partition(user("ann")) == partition(user("ann"))
    posing = {"x-keyturn-tenant": Token.unverified(other).iss, "x-keyturn-user": "0" * 32}
    assert partition(token, headers=posing, user="ann") == partition(token)


def test_revoking_by_id_user_and_all(appliance):
    first, tenants = appliance.onboard("revoker"), appliance.tenants
    second = tenants.json("tenant", "token", "revoker")
    ann, bob = (tenants.token("revoker", "--user", name) for name in ("ann", "bob"))

    def working():
        return [appliance.outcome(each) == "ok" for each in (first, second["token"], ann, bob)]

    assert working() == [True, True, True, True]
    tenants.run("tenant", "revoke", "revoker", f" {second['id'].upper()}\r\n")
    assert working() == [True, False, True, True]
    tenants.run("tenant", "revoke", "revoker", "--user", "ann")
    assert working() == [True, False, False, True]
    assert appliance.outcome(tenants.token("revoker", "--user", "ann")) == "ok"
    assert tenants.json("tenant", "revoke", "revoker", "--all")["revocations"] == 0
    assert working() == [False, False, False, False]
    assert appliance.outcome(tenants.token("revoker")) == "ok"


def test_revoking_ends_a_running_stream(appliance):
    token = appliance.onboard("streamer")
    request = appliance.request(token, prompt="endless", stream=True)
    response = appliance.http.send(request, stream=True)
    appliance.tenants.run("tenant", "revoke", "streamer", token)
    last = response.read().strip().splitlines()[-1].removeprefix(b"data: ")
    assert json.loads(last)["error"]["message"] == "The token has been revoked."


def test_revoking_withholds_an_answer_in_the_making(appliance):
    token = appliance.onboard("waiter")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(appliance.post, token, prompt="slow")
        appliance.tenants.run("tenant", "revoke", "waiter", token)
        assert answer.result().status_code == 401


def test_a_release_takes_back_a_wrong_clocks_time(appliance):
    token = appliance.onboard("hasty")
    attested = attest(appliance.url, read_once(appliance.policy))
    visit = make_visit(key_file(appliance, "hasty"), attested, False, None, time.time() + 1e8)
    appliance.http.post("/v1/tenant", content=visit.model_dump_json())
    appliance.tenants.run("tenant", "status", "hasty")
    assert appliance.outcome(token) == "invalid_api_key"
    appliance.tenants.run("tenant", "release", "hasty")
    assert appliance.outcome(token) == "ok"


def test_the_longest_record_works_and_then_asks_for_all(appliance):
    token, tenant = appliance.onboard("busy"), key_file(appliance, "busy")
    users = {f"{i:032x}": int(time.time() * 1000) for i in range(MAX_REVOCATIONS)}
    full = tenant.with_record(tenant.current_record.revoking(Revocations(users_until_ms=users)))
    (appliance.tenants.path / "tenants" / "busy.key").write_text(full.model_dump_json())
    appliance.tenants.run("tenant", "release", "busy")
    assert appliance.outcome(token) == "ok"
    assert "--all" in appliance.tenants.run("tenant", "revoke", "busy", token, status=1).stderr
    appliance.tenants.run("tenant", "revoke", "busy", "--all")
    assert appliance.outcome(token) == "invalid_api_key"


@pytest.fixture
def registered(tmp_path):
    state, tenant = State(tmp_path), KeyFile.generate("https://localhost", "policy")
    invite = Invite(id="1", name="a", plan="p", exp=0)
    state.register(public_key(tenant.identity), invite, tenant.record)
    return state, tenant


def test_turning_the_hosts_clock_back_revives_no_token(registered):
    state, tenant = registered
    token = Token.issue(tenant.identity, None, 100, 1000)

    def authorize(signed_time):
        standing = Standing(record=tenant.record, released=True, signed_time=signed_time, as_of=0)
        return Access(state, lambda _: standing, clock=lambda: 50).authorize(token)

    assert authorize(signed_time=100.0)
    with pytest.raises(ApiError, match="expired"):
        authorize(signed_time=101.0)


def test_a_key_swapped_on_disk_signs_nothing(registered, tmp_path, monkeypatch):
    state, tenant = registered
    with sqlite3.connect(tmp_path / "appliance.db") as database:
        database.execute("UPDATE tenants SET identity = ?", (public_key(bytes(32)),))
    forged = "Bearer " + Token.issue(tenant.identity, None, 100, 1000).sign(bytes(32))
    access = Access(state, None, time.time)
    with pytest.raises(ApiError, match="not valid"):
        access.authenticate(forged)

    monkeypatch.setattr("keyturn.gateway.state.tenant_id", lambda _: tenant.tenant_id)  # control
    assert access.authenticate(forged).iss == tenant.tenant_id


def test_an_overtaken_answer_does_not_undo_a_revocation(registered):
    state, tenant = registered
    token, access = Token.issue(tenant.identity, None, 100, 1000), Access(state, None, time.time)
    newer = tenant.with_record(tenant.current_record.revoking(Revocations(tokens=[token.jti])))
    for as_of, held in ((2, newer), (1, tenant)):
        standing = Standing(record=held.record, released=True, signed_time=0, as_of=as_of)
        access.learn(tenant.tenant_id, standing)
    with pytest.raises(ApiError, match="revoked"):
        access.recheck(token)


def test_the_gateway_keeps_little_of_an_idle_tenant(registered):
    access, record, count = Access(None, None, time.time), registered[1].record, 700

    def learn(number):
        now = time.time(), time.monotonic_ns()
        standing = Standing(record=record, released=True, signed_time=now[0], as_of=now[1])
        access.learn(f"{number:064x}", standing)

    learn(count)  # builds the schemas
    tracemalloc.start()
    for number in range(count):
        learn(number)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / count < 400


def test_a_reader_of_the_state_blocks_no_write(registered, tmp_path):
    state, tenant = registered
    reader = sqlite3.connect(tmp_path / "appliance.db")
    reader.executescript("BEGIN; SELECT * FROM tenants;")
    state.keep_record(tenant.tenant_id, "newer")
    assert state.record(tenant.tenant_id) == "newer"
