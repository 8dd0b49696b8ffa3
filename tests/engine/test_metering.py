"""Limits and usage over the real vLLM."""

from collections import Counter

import httpx2
import openai
import pytest

from tests.support.appliance import eventually
from tests.support.crowds import LETTERS, assert_charged_as_delivered
from tests.support.customers import Customer, metric

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"


@pytest.mark.long
def test_200_users_of_seven_tenants_are_charged_what_they_were_delivered(served, monkeypatch):
    def prompt_tokens(system, user):
        return len(f"system: {system}\nuser: {user}\nassistant: ")

    assert_charged_as_delivered(served, monkeypatch, prompt_tokens)


def test_usage_is_what_the_answers_say_whatever_was_cached(served, monkeypatch):
    acme, said = Customer(served, monkeypatch), Counter()
    for fields in [
        {"prompt": "x" * 40},
        {"prompt": "x" * 40},
        {"prompt": ["ab", "cde"], "n": 2},
        {"prompt": "abc", "echo": True, "max_tokens": 0},
        {"stop": "a", "logit_bias": {"97": 100}},
    ]:
        counts = acme.post(**{"max_tokens": 3} | fields).json()["usage"]
        said.update(counts.pop("prompt_tokens_details"), prompt=counts["prompt_tokens"])
        said.update(completion=counts["completion_tokens"])
    for stream in (False, True):  # vLLM refuses this only after the gateway has admitted it
        assert acme.post(logit_bias={"256": 1}, stream=stream).status_code == 400
    assert said["cached_tokens"] == 32
    assert acme.used() == (5, 0, said["prompt"], said["completion"]) == (5, 0, 90, 19)


def test_the_closing_usage_chunk(served, monkeypatch):
    acme = Customer(served, monkeypatch)
    ask = {"model": "tiny", "messages": [{"role": "user", "content": "Name two rivers"}]}
    create = served.openai(acme.token).chat.completions.create
    for options in ({"include_usage": True}, {"include_usage": False}, openai.omit):
        chunks = list(create(**ask, max_tokens=4, stream=True, stream_options=options))
        if options == {"include_usage": True}:
            last = chunks.pop()
            assert last.choices == [] and last.usage.total_tokens == 33 + 4
        assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert acme.used() == (3, 0, 99, 12)


def test_without_max_tokens_an_answer_ends_within_a_small_plan(served, monkeypatch):
    acme = Customer(served, monkeypatch, tokens_per_minute=60)
    answer = acme.post(CHAT).json()
    assert answer["choices"][0]["finish_reason"] == "length"
    assert answer["usage"]["completion_tokens"] == 15
    assert acme.post(CHAT).status_code == 429
    assert acme.used() == (1, 0, 20, 15)


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_request_frees_its_slot_and_is_charged(served, monkeypatch, stream):
    """That it frees the engine too is in test_serving.py."""
    acme = Customer(served, monkeypatch, concurrency=1)
    acme.post(max_tokens=1)
    log = served.log
    request = served.request(acme.token, max_tokens=3000, stream=stream, logit_bias=LETTERS)
    if stream:
        response = served.http.send(request, stream=True)
        lines = filter(None, response.iter_lines())
        assert all("choices" in next(lines) for _ in range(15))
        response.close()
    else:
        request.extensions["timeout"]["read"] = 2
        with pytest.raises(httpx2.ReadTimeout):
            served.http.send(request)
    eventually(lambda: metric(served, "keyturn_requests_in_flight") == 0, 10)
    requests, failed, prompt, completion = acme.used()
    assert (requests, failed, prompt) == (2, 1, 4) and (15 if stream else 1) < completion < 3000
    assert served.outcome(acme.token) == "ok"
    assert "ERROR" not in served.log.removeprefix(log)  # as when vLLM's abort fails
