"""Adapters in the real vLLM, as a tenant uses them."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from keyturn.client import adapters
from keyturn.client.tenant import Tenant
from tests.support.adapters import peft_adapter, tensors, upload

pytestmark = pytest.mark.engine

PROMPT = list(range(40, 240))
TOLERANCE = 1e-3


class User:
    def __init__(self, appliance, name):
        self.appliance, self.token = appliance, appliance.onboard(name)
        self.tenant = Tenant(name)

    def add(self, name, what):
        adapters.add(self.tenant, name, what)

    def ask(self, model, prompt=PROMPT, **fields):
        fields = {"max_tokens": 4, "temperature": 0, "logprobs": 0} | fields
        response = self.appliance.post(self.token, model=model, prompt=prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()


@pytest.fixture(scope="module")
def users(served):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEYTURN_HOME", str(served.tenants.path))
        a, b = (User(served, f"adapters-{secrets.token_hex(4)}") for _ in range(2))
    with closing(a.tenant), closing(b.tenant):
        yield a, b


def logprobs(answer):
    return torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"])


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def gap(one, other):
    return (one - other).abs().max()


@torch.no_grad()
def greedy_logprobs(model, steps=4):
    tokens, found = list(PROMPT), []
    for _ in range(steps):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(best.indices.item())
        found.append(best.values)
    return torch.stack(found)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 16},
        {"use_rslora": True, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {
            "rank_pattern": {"v_proj": 7, r"^model\.layers\.0\..*": 2},
            "alpha_pattern": {"up_.*": 30},
        },
    ],
    ids=["plain", "rslora", "patterns"],
)
def test_log_probabilities_are_peft_s(users, tiny_llama, tmp_path, options):
    expected = greedy_logprobs(peft_adapter(tiny_llama, tmp_path / "made", **options))
    users[0].add("made", adapters.Upload.of_folder(tmp_path / "made"))
    answer = users[0].ask("made")
    assert answer["model"] == "made" and gap(logprobs(answer), expected) < TOLERANCE
    assert gap(logprobs(users[0].ask("tiny")), expected) > 10 * TOLERANCE


def test_new_weights_under_an_old_name_never_read_the_old_ones_cache(users):
    a, b = users
    a.add("tone", upload(1))
    old = a.ask("tone")
    assert cached(old) == 0 and cached(a.ask("tone")) > 0
    b.add("tone", upload(2))
    cold = b.ask("tone")
    assert cached(cold) == 0 and gap(logprobs(a.ask("tone")), logprobs(old)) < TOLERANCE

    a.add("tone", upload(2))
    new = a.ask("tone")
    assert cached(new) == 0
    assert gap(logprobs(new), logprobs(cold)) < TOLERANCE < gap(logprobs(new), logprobs(old))


def test_a_streamed_chat_names_the_adapter(users, served):
    users[0].add("tone", upload(1))
    response = served.post(
        users[0].token, "/v1/chat/completions", model="tone", stream=True, max_tokens=2
    )
    events = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    assert {json.loads(event)["model"] for event in events} == {"tone"}


def test_more_adapters_than_slots_and_one_that_overflows_run_together_as_they_do_alone(users):
    asks = [(user, f"n{number}") for user in users for number in range(5)]
    for seed, (user, name) in enumerate(asks):
        user.add(name, upload(seed))
    users[1].add("huge", upload(tensors(spread=1e30)))
    asks.append((users[0], "tiny"))

    def ask(pair, salt="together"):
        return logprobs(pair[0].ask(pair[1], PROMPT[:20], max_tokens=6, cache_salt=salt))

    alone = [ask(pair, "alone") for pair in asks]
    with ThreadPoolExecutor(len(asks) + 1) as threads:
        wild = {"temperature": 0.7, "top_p": 0.5, "max_tokens": 30}
        overflowing = threads.submit(users[1].ask, "huge", **wild)
        together = list(threads.map(ask, asks))
    assert max(map(gap, alone, together)) < TOLERANCE < min(map(gap, alone, alone[1:]))
    assert logprobs(overflowing.result()).isfinite().all()
