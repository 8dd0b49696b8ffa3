"""When the clients and the proxy release, and when not, against a server that answers to order."""

import asyncio
import gc
import json
import threading
from types import SimpleNamespace

import httpx2
import pytest

import keyturn
from keyturn.client import agent, tokens
from keyturn.client.credential import Credential
from keyturn.client.credential_store import find_credentials
from keyturn.client.keyfile import KeyFile
from keyturn.client.proxy import Proxy
from keyturn.client.recovery import Recovery
from keyturn.client.transport import AsyncTransport
from keyturn.client.verification import read_once
from keyturn.errors import ApiError, AttestationRefused, engine_unavailable, key_not_released
from keyturn.protocol.visit import Proof, Receipt, Visit
from keyturn_policies.release import ReleasePolicy
from tests.support.appliance import eventually
from tests.support.impostor import MODEL, policy_text


@pytest.fixture
def case(impostor, tmp_path, monkeypatch):
    """Every request gets `refusal`, however many releases there are."""
    key_file, policy = KeyFile.generate(impostor.url, "policy"), tmp_path / "policy.toml"
    policy.write_text(policy_text())
    token = tokens.issue(key_file, None, 60)
    case = SimpleNamespace(requests=[], releases=0, refusal=key_not_released(), failure=None)
    case.policy, case.credential = policy, Credential.of("a", key_file).line()
    case.token, case.forged = token.sign(key_file.identity), token.sign(key_file.releaser)
    evidence = impostor.RequestHandlerClass.do_POST

    def answer(handler):
        if handler.path == "/v1/evidence":
            return evidence(handler)
        body, error = handler.rfile.read(int(handler.headers["content-length"])), case.refusal
        if handler.path == "/v1/tenant":
            keys = bool(Proof.unverified(Visit.model_validate_json(body).proof).sealed_keys)
            case.releases, error = case.releases + keys, keys and case.failure
            reply = Receipt(name="a", plan="p", released=keys, signed_time=0, poll_seconds=99)
        else:
            case.requests.append((handler.path, handler.headers["authorization"], body))
        handler.send_response(error.status if error else 200)
        for header in error.headers.items() if error else ():
            handler.send_header(*header)
        handler.end_headers()
        text = json.dumps(error.body()) if error else reply.model_dump_json()
        return handler.wfile.write(text.encode())

    monkeypatch.setattr(impostor.RequestHandlerClass, "do_POST", answer)
    return case


@pytest.fixture(params=["sync", "async", "proxy"])
def post(request, case, impostor, monkeypatch):
    monkeypatch.setattr(agent, "watch", lambda *args, **options: None)  # polls would blur counts
    options = {"policy": case.policy, "credential": case.credential}
    if request.param == "sync":
        http = keyturn.http_client(impostor.url, **options)
    elif request.param == "async":
        http = keyturn.async_http_client(impostor.url, **options)
    else:
        policy = read_once(case.policy)
        recovery = Recovery(find_credentials(case.credential), impostor.url, policy)
        app = Proxy(AsyncTransport(impostor.url, policy, recovery))
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://proxy")

    def post(token=case.token, path="/v1/completions"):
        reply = http.post(path, content=b"prompt", headers={"authorization": f"Bearer {token}"})
        reply = reply if request.param == "sync" else asyncio.run(reply)
        if reply.status_code == 502:
            raise AttestationRefused([reply.text])
        return reply

    return post


def test_a_request_is_sent_again_once_and_unchanged(case, post):
    assert post(path="/v1/completions?a=b%20c").json() == case.refusal.body()
    assert case.requests == [("/v1/completions?a=b%20c", f"Bearer {case.token}", b"prompt")] * 2
    assert case.releases == 1


def test_other_tokens_and_other_errors_release_nothing(case, post):
    stranger = KeyFile.generate("https://127.0.0.1:1", "policy")
    for token in (tokens.issue(stranger, None, 60).sign(stranger.identity), case.forged, "x"):
        assert post(token).json() == case.refusal.body()
    headers = {"retry-after": "7", "x-ratelimit-remaining-tokens": "0"}
    for case.refusal in (engine_unavailable(), ApiError(429, "rate_limit_exceeded", "")):
        case.refusal.headers = headers
        reply = post()
        assert reply.json() == case.refusal.body() and headers.items() <= {*reply.headers.items()}
    assert (len(case.requests), case.releases) == (5, 0)


@pytest.mark.parametrize(("rest", "releases"), [(600, 1), (0, 5)])
def test_a_failed_release_is_named_and_not_repeated(case, post, monkeypatch, rest, releases):
    monkeypatch.setattr(agent, "RETRY_SECONDS", rest)
    case.failure = ApiError(409, "keys_differ", "Other keys.")
    for reply in (post() for _ in range(5)):
        assert reply.status_code == 503 and "could not release the key: Other keys" in reply.text
    assert (len(case.requests), case.releases) == (5, releases)


@pytest.mark.parametrize("checked", [True, False])
def test_a_release_verifies_afresh_and_a_refusal_ends_all_sending(
    case, post, impostor, monkeypatch, checked
):
    post()
    case.requests, case.releases = [], 0
    other_model = MODEL.replace("11", "12")
    impostor.answer = lambda challenge: impostor.evidence(challenge, model=other_model)
    if not checked:
        monkeypatch.setattr(ReleasePolicy, "check", lambda *_: [])
        post()
        assert (len(case.requests), case.releases) == (2, 1)
        return
    for _ in range(2):
        with pytest.raises(AttestationRefused, match="model"):
            post()
    assert (len(case.requests), case.releases) == (1, 0)


def pollers():
    return [thread for thread in threading.enumerate() if thread.name == "keyturn a"]


def test_polling_ends_with_a_client_that_is_closed_or_dropped(case, impostor):
    options = {"policy": case.policy, "credential": case.credential}
    closed, dropped = (keyturn.http_client(impostor.url, **options) for _ in range(2))
    assert len(pollers()) == 2
    closed.close()
    del dropped
    gc.collect()
    eventually(lambda: not pollers())


def test_a_forked_client_polls_for_itself(case, impostor, monkeypatch):
    with keyturn.http_client(impostor.url, policy=case.policy, credential=case.credential) as http:
        (inherited,) = pollers()
        monkeypatch.setattr("keyturn.client.recovery.os", SimpleNamespace(getpid=lambda: -1))
        http.post("/v1/completions")
        assert {*pollers()} - {inherited}
    eventually(lambda: not pollers())
