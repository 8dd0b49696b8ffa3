"""Limits and usage over the real vLLM."""

import asyncio
from collections import Counter

import httpx2
import openai
import pytest

import keyturn
from keyturn.client import usage
from tests.support.appliance import eventually
from tests.support.customers import ALWAYS, Customer, metric

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"
LETTERS = {str(letter): 100 for letter in range(97, 123)}  # so that each token is one character


def test_200_users_of_seven_tenants_are_charged_what_they_were_delivered(served, monkeypatch):
    tenants = [Customer(served, monkeypatch) for _ in range(7)]
    users = [(tenants[number % 7], f"user {number}", number) for number in range(200)]

    async def converse(http, tenant, user, number):
        token, text = tenant.token_for(user), f"I am {user}."
        client = openai.AsyncOpenAI(
            base_url=f"{served.url}/v1", api_key=token, http_client=http, max_retries=0
        )
        ask = {"model": "tiny", "messages": [{"role": "user", "content": text}]}
        ask |= {"max_tokens": 2 + number % 4, "n": 1 + (number % 25 == 0), "logit_bias": LETTERS}
        if number % 2:
            chunks = await client.chat.completions.create(**ask, stream=True)
            parts = [choice.delta.content async for chunk in chunks for choice in chunk.choices]
        else:
            whole = await client.chat.completions.create(**ask)
            parts = [choice.message.content for choice in whole.choices]
        delivered = len("".join(filter(None, parts)))
        assert delivered == ask["n"] * ask["max_tokens"]
        return (tenant.name, user), (1, 0, len(f"user: {text}\nassistant: "), delivered)

    async def crowd():
        async with keyturn.async_http_client(served.url, policy=served.policy) as http:
            return dict(await asyncio.gather(*(converse(http, *user) for user in users)))

    delivered = asyncio.run(crowd())
    charged = {
        (tenant.name, row["user"]): tuple(row[name] for name in usage.COUNTS[:4])
        for tenant in tenants
        for row in tenant.rows()
    }
    assert charged == delivered and len(charged) == 200
    totals = Counter()
    for (name, _), (_, _, prompt, completion) in delivered.items():
        totals[name] += prompt + completion
    billed = usage.by_account(usage.of_everyone(served.url, served.policy, ALWAYS))
    assert totals.items() <= {row["tenant"]: row["total_tokens"] for row in billed}.items()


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
