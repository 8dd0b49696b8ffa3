"""Plans' limits, through the gateway."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import httpx2
import openai
import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.gateway.schemas import MAX_LOGPROBS
from tests.support.appliance import eventually
from tests.support.customers import Customer, metric

FIFTY = "tide " * 50


@pytest.fixture
def customer(appliance, monkeypatch):
    return partial(Customer, appliance, monkeypatch)


def together(count, ask):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: ask(), range(count)))


def left(response):
    return [int(response.headers[f"x-ratelimit-remaining-{n}"]) for n in ("requests", "tokens")]


@pytest.mark.parametrize("stream", [False, True])
def test_simultaneous_requests_cannot_pass_the_token_limit(appliance, token, customer, stream):
    acme = customer(tokens_per_minute=600)
    responses = together(12, lambda: acme.post(prompt=FIFTY, max_tokens=150, stream=stream))
    assert sorted(response.status_code for response in responses) == [200] * 3 + [429] * 9
    for refused in (response for response in responses if response.status_code == 429):
        error = refused.json()["error"]
        assert (error["type"], error["code"]) == ("tokens", "rate_limit_exceeded")
        assert 1 <= int(refused.headers["retry-after"]) <= 60 and left(refused) == [9997, 0]
    assert acme.used() == (3, 0, 150, 450)
    assert appliance.post(token, prompt=FIFTY, max_tokens=150).status_code == 200


def test_nor_the_request_limit(appliance, customer):
    acme = customer(requests_per_minute=4)
    assert [r.status_code for r in together(12, acme.post)].count(200) == 4
    with pytest.raises(openai.RateLimitError, match="4 requests a minute") as refusal:
        appliance.openai(acme.token_for("ann")).completions.create(model="m", prompt="hi")
    assert refusal.value.type == "requests"


def test_nor_the_number_of_users(appliance, customer):
    acme = customer(users=3)
    tokens = [acme.token_for(f"user {number}") for number in range(12)]
    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(appliance.outcome, tokens))
    assert sorted(outcomes) == ["ok"] * 3 + ["plan_exceeded"] * 9
    assert [appliance.outcome(token) for token in tokens] == outcomes
    refused = appliance.post(tokens[outcomes.index("plan_exceeded")])
    assert "allows 3 users" in refused.text
    assert left(acme.post())[0] == 10_000 - 7 and len(acme.rows()) == 4


def test_headers_and_the_return_of_unused_tokens(customer):
    acme = customer(requests_per_minute=10, tokens_per_minute=600)
    whole = acme.post(prompt=FIFTY)  # three tokens of the 150 that it may have
    assert left(whole) == [9, 547]
    assert [whole.headers[f"x-ratelimit-limit-{n}"] for n in ("requests", "tokens")] == [
        "10",
        "600",
    ]
    assert 0 < float(whole.headers["x-ratelimit-reset-tokens"].removesuffix("s")) <= 60.001
    assert left(acme.post(prompt=FIFTY, stream=True)) == [8, 347]
    assert left(acme.post(prompt=["a", "b c"], n=2, max_tokens=5)) == [7, 494 - 23]


def test_without_max_tokens_an_answer_ends_within_the_plan(customer):
    assert (
        customer(tokens_per_minute=600).post(prompt="long").json()["usage"]["total_tokens"] == 151
    )
    assert customer(context=40).post(prompt="long").json()["usage"]["total_tokens"] == 40


def test_what_can_never_fit_is_not_worth_a_retry_and_is_not_billed(customer):
    acme = customer(tokens_per_minute=150, context=100, n=4)
    for fields, code, param in [
        ({"n": 5}, "plan_exceeded", "n"),
        ({"n": 3, "prompt": ["a", "b"]}, "plan_exceeded", "n"),
        ({"n": 3_000_000}, "invalid_request", "n"),
        ({"prompt": FIFTY, "max_tokens": 51}, "context_length_exceeded", "max_tokens"),
        ({"prompt": FIFTY * 2}, "context_length_exceeded", "max_tokens"),
        ({"prompt": FIFTY, "max_tokens": 26, "n": 4}, "plan_exceeded", "max_tokens"),
        ({"prompt": "refused", "max_tokens": 0}, "invalid_request", "a"),
    ]:
        for stream in (False, True):
            response = acme.post(stream=stream, **fields)
            error = response.json()["error"]
            assert (response.status_code, error["code"], error["param"]) == (400, code, param)
    assert acme.rows() == []
    assert acme.post(prompt=FIFTY, max_tokens=50, n=2).status_code == 200


def test_the_default_plan_takes_32_at_once(appliance, token, customer):
    acme = customer()
    with ExitStack() as streams:
        for _ in range(32):
            assert streams.enter_context(acme.stream(prompt="silent")).status_code == 200
        refused = acme.post()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert metric(appliance, "keyturn_requests_in_flight") == 32
        assert appliance.outcome(token) == "ok"
    eventually(lambda: metric(appliance, "keyturn_requests_in_flight") == 0)
    assert acme.used() == (32, 32, 32, 96)


@pytest.mark.parametrize("stream", [False, True])
def test_failures_give_their_slots_back(appliance, customer, stream):
    acme = customer(concurrency=2)
    for _ in range(4):
        failed = acme.post(prompt="error", stream=stream, max_tokens=0)
        assert (failed.status_code, failed.json()["error"]["code"]) == (503, "engine_unavailable")
        assert "engine_unavailable" in acme.post(prompt="error", stream=stream).text
    assert acme.post().status_code == 200
    failures = 'keyturn_responses_total{route="/v1/completions",status="503"}'
    before = metric(appliance, failures)
    for _ in range(2):
        request = appliance.request(acme.token, prompt="silent", stream=stream, max_tokens=0)
        request.extensions["timeout"]["read"] = 0.3
        with pytest.raises(httpx2.ReadTimeout):
            appliance.http.send(request)
    eventually(lambda: metric(appliance, "keyturn_requests_in_flight") == 0)
    assert acme.post().status_code == 200
    assert metric(appliance, failures) == before >= 4  # a client's leaving is none


def test_the_slot_is_free_before_the_last_event_arrives(customer):
    acme = customer(concurrency=1)
    for prompt, last in [("hi", "[DONE]")] * 15 + [("cut", "error")] * 3:
        with acme.stream(prompt=prompt) as response:
            lines = response.iter_lines()
            next(line for line in lines if last in line)
            assert acme.post().status_code == 200  # on another connection


@pytest.mark.parametrize(
    ("tokens_per_minute", "status", "remaining", "used"),
    [(100, 200, [8, 100 - 14], (2, 0, 5, 9)), (10, 429, [9, 1], (2, 1, 3, 6))],
)
def test_a_request_that_a_rotation_cuts_short_counts_once_with_all_its_tokens(
    appliance, customer, tokens_per_minute, status, remaining, used
):
    acme = customer(requests_per_minute=10, tokens_per_minute=tokens_per_minute)
    handle = acme.post(max_tokens=3).json()["body"]["vllm_xargs"]["keyturn_key"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(acme.post, prompt=f"queued {handle}", max_tokens=3)
        eventually(lambda: metric(appliance, "keyturn_requests_in_flight") == 1)
        time.sleep(0.2)
        acme.tenant.store.update(KeyFile.rotated)
        with closing(acme.tenant):
            acme.tenant.release()
        assert (waiting.result().status_code, left(waiting.result())) == (status, remaining)
    assert acme.used() == used


def test_an_answer_holds_only_so_many_log_probabilities(customer):
    acme, tokens = customer(), MAX_LOGPROBS // (20 * 100)
    echo = {"echo": True, "max_tokens": 0, "n": 100, "logprobs": 19}
    chat = {"route": "/v1/chat/completions", "n": 100, "logprobs": True, "top_logprobs": 19}
    for more, status in (0, 200), (1, 400):
        assert acme.post(prompt="a " * (tokens + more), **echo).status_code == status
        assert acme.post(max_completion_tokens=tokens + more, **chat).status_code == status
    assert acme.post(max_tokens=tokens + 1, **chat).json()["error"]["param"] == "logprobs"
    unstated = acme.post(messages=[{"role": "user", "content": "long"}], **chat).json()
    assert unstated["usage"]["completion_tokens"] == 100 * tokens
