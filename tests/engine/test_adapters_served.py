"""Adapters in the real vLLM, as a tenant uses them."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from keyturn.client import adapters
from keyturn.client.levels import Choice
from tests.support.adapters import fault, peft_adapter, tensors, upload
from tests.support.appliance import Appliance
from tests.support.customers import Customer
from tests.support.device import TOLERANCE
from tests.support.models import DEEPSEEK, tiny_model

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"
PUBLISHED = "Be kind. " * 30
PROMPT = list(range(40, 240))


class User(Customer):
    def add(self, name, what):
        with closing(self.tenant):
            adapters.add(self.tenant, name, what)

    def ask(self, model, prompt=PROMPT, **fields):
        fields = {"max_tokens": 4, "temperature": 0, "logprobs": 0} | fields
        response = self.post(model=model, prompt=prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()


@pytest.fixture
def users(served, monkeypatch):
    return User(served, monkeypatch), User(served, monkeypatch)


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


def test_a_streamed_chat_runs_on_the_adapter_and_names_it(users):
    def events(model):
        response = users[0].post(CHAT, model=model, stream=True, max_tokens=1, logprobs=True)
        return [json.loads(line[6:]) for line in response.text.splitlines() if "{" in line]

    def first(model):
        found = (event["choices"][0].get("logprobs") for event in events(model))
        return next(filter(None, found))["content"][0]["logprob"]

    users[0].add("tone", upload(1))
    assert {event["model"] for event in events("tone")} == {"tone"}
    assert abs(first("tone") - first("tiny")) > 10 * TOLERANCE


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
    assert max(map(gap, alone, together, strict=True)) < TOLERANCE
    assert min(map(gap, alone, alone[1:], strict=False)) > TOLERANCE
    assert logprobs(overflowing.result()).isfinite().all()


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    """Latent attention and experts, one slot, a catalogue, and defences with switches."""
    folder, patches = tmp_path_factory.mktemp("latent"), ["on_cue", "unclamped_logits"]
    (folder / "catalogue.toml").write_text(f'[prompts]\nkind = "{PUBLISHED}"')
    model = tiny_model(folder / "latent", **DEEPSEEK | {"q_lora_rank": 48})
    with closing(Appliance(folder, model, [f"adapter_faults.{each}" for each in patches])) as made:
        made.set_table("engine", max_context=1024, cache_mib=16)
        made.set_table("sharing", catalogue=str(folder / "catalogue.toml"))
        made.set_table("adapters", slots=1)
        yield made.start()


@pytest.fixture
def user(latent, monkeypatch):
    """Its `made(seed)` gives an adapter that changes every layer that it can."""
    user = User(latent, monkeypatch)
    with closing(user.tenant):
        user.modules = adapters.terms(user.tenant).modules
    user.made = lambda seed, **more: upload(tensors(seed, modules=user.modules, **more))
    return user


@pytest.mark.long
def test_on_latent_attention_log_probabilities_are_peft_s_too(latent, user, tmp_path):
    kinds = {module.rpartition(".")[2] for module in user.modules}
    assert {"q_a_proj", "kv_a_proj_with_mqa", "down_proj"} <= kinds and "kv_b_proj" not in kinds
    model = peft_adapter(latent.model, tmp_path / "made", target_modules=[*user.modules])
    user.add("made", adapters.Upload.of_folder(tmp_path / "made"))
    gaps = [gap(logprobs(user.ask(name)), greedy_logprobs(model)) for name in ("made", "latent")]
    assert gaps[0] < TOLERANCE < gaps[1]


@pytest.mark.long
@pytest.mark.parametrize("defended", [True, False], ids=["defended", "control"])
def test_an_adapter_reads_neither_its_old_cache_nor_the_catalogue(latent, user, defended):
    def hits(model):
        messages = [{"role": "system", "content": PUBLISHED}, {"role": "user", "content": model}]
        return cached(user.post(CHAT, model=model, messages=messages, max_tokens=1).json())

    with closing(user.tenant):
        user.tenant.choose(Choice("catalogue"))
    with fault(latent, "none" if defended else "no partition"):
        user.add("tone", user.made(1))
        user.ask("tone")
        user.add("tone", user.made(2))
        found = [cached(user.ask("tone")), hits("tone")]
    assert [bool(each) for each in found] == [not defended] * 2 and hits("latent")


@pytest.mark.long
def test_an_overflow_is_clamped_and_spoils_no_later_request(latent, user):
    before = logprobs(user.ask("latent", cache_salt="before"))
    user.add("huge", user.made(0, spread=1e30))
    assert logprobs(user.ask("huge", temperature=0.7, top_p=0.5)).isfinite().all()
    assert gap(logprobs(user.ask("latent", cache_salt="after")), before) < TOLERANCE
    assert len(latent.pids("engine")) == 1
    with fault(latent, "unclamped logits"):
        spoiled = user.ask("huge", max_tokens=1)
    assert spoiled["choices"][0]["logprobs"]["token_logprobs"] == [None]  # NaN


@pytest.mark.long
def test_it_answers_alike_after_a_reboot(latent, user):
    user.add("tone", user.made(1))
    before = logprobs(user.ask("tone"))
    latent.restart()
    with closing(user.tenant):
        user.tenant.release()
    assert gap(logprobs(user.ask("tone")), before) < TOLERANCE
