"""The suite's logic, against a model of an appliance with any noise and any fault."""

import json
import math
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.client.isolation import report
from keyturn.client.isolation.answers import LISTED, Answer, Candidate, Position, gap
from keyturn.client.isolation.asking import Asker
from keyturn.client.isolation.callers import Ask, Caller
from keyturn.client.isolation.suite import Suite
from keyturn.client.isolation.verdict import Verdict
from keyturn.client.isolation.weights import RANK, random_adapter
from keyturn.client.probing.patience import PATIENCE_SECONDS
from keyturn.errors import ApiError, KeyturnError

VOCABULARY, TOKENS = 40, 4


@dataclass
class Model(Asker):
    """Logits are a sum of parts that follow from the text so far, the prompt and the adapter."""

    noise: float = 0
    adapter_scale: float = 4
    prompt_scale: float = 2
    context: int = 1000  # for the answer
    caches: bool = True

    def __post_init__(self):
        self.adapters, self.cache, self.tenants, self.batch = {}, set(), 0, []

    def enrol(self):
        self.tenants += 1
        tenant = self.tenants

        def upload(name, strength):
            self.adapters[tenant] = random.random(), strength

        return SimpleNamespace(token=lambda user=None: (tenant, user), upload=upload)

    def together(self, asks):
        self.batch = asks
        return [self._attempt(ask) for ask in asks]

    def ask(self, ask):
        if ask.tokens > self.context:
            raise ApiError(400, "context_length_exceeded", "Too long.")
        adapter = self.adapter_for(ask) if ask.caller.model == "audit" else None
        partition = self.partition_of(ask), ask.salt, adapter
        hit = self.caches and partition in self.cache
        self.cache.add(partition)
        positions = []
        for _ in range(ask.tokens):
            text = "".join(position.chosen for position in positions)
            logits = spread(3, text) + spread(self.prompt_scale, text, ask.system)
            logits += spread(self.noise_for(adapter), random.random())
            if adapter:
                logits += spread(self.adapter_scale * adapter[1], text, adapter[0])
            positions.append(top(logits))
        return Answer(self.text_for(ask), positions, 16 * hit)

    def noise_for(self, adapter):
        return self.noise

    def adapter_for(self, ask):
        return self.adapters[ask.caller.token[0]]

    def partition_of(self, ask):
        return ask.caller.token

    def text_for(self, ask):
        return ask.system


class Vector(list):
    def __add__(self, other):
        return Vector(map(sum, zip(self, other, strict=True)))

    __iadd__ = __add__


def spread(scale, *seed):
    draw = random.Random(repr(seed))
    return Vector(draw.gauss(0, scale) for _ in range(VOCABULARY))


def top(logits):
    most = max(logits)
    total = most + math.log(sum(math.exp(logit - most) for logit in logits))
    ranked = sorted(enumerate(logits), key=lambda each: -each[1])[:LISTED]
    return Position(f"{ranked[0][0]} ", [Candidate(f"{i} ", x - total) for i, x in ranked])


def audit(model, seed=0):
    random.seed(seed)
    suite = Suite(model, TOKENS, lambda message: None)
    suite.run(model.enrol, "base")
    return Verdict.of(suite.baseline, suite.seen)


def failed(verdict):
    return [name for name, check in verdict.checks.items() if check.failures]


def test_a_sound_appliance_passes_every_check():
    verdict = audit(model := Model())
    found = report.document(verdict)
    assert (found["passed"], found["reasons"], model.tenants, len(model.adapters)) == (
        True, [], 7, 5,
    )  # fmt: skip
    answers = {name: check["answers"] for name, check in found["checks"].items()}
    assert answers.pop("solo runs") >= 7 + 9 * 4
    assert answers == {
        "after a long answer": 6,
        "each adapter in turn": 5,
        "five adapters at once": 10,
        "two users of one tenant": 6,
        "ten rapid switches": 11,
        "a burst": 32,
    }
    assert found["checks"]["after a long answer"]["longest_answer"] == 8 * TOKENS
    assert report.text(verdict).count("\nok  ") == 7


@pytest.mark.parametrize("seed", range(2))
def test_noise_as_in_bfloat16_passes_and_hides_no_crossed_adapter(seed):
    verdict = audit(Model(noise=0.05), seed)
    assert verdict.result == "pass" and all(each.noise > 0.05 for each in verdict.scales.values())
    assert audit(CrossesInBatches(noise=0.05), seed).result == "fail"


@pytest.mark.parametrize("scale", [0.3, 100])
def test_adapters_are_made_as_strong_as_the_model_needs(scale):
    verdict = audit(model := Model(adapter_scale=scale))
    assert verdict.result == "pass"
    assert all(each.separation >= 0.5 for each in verdict.scales.values())
    assert all((strength > 1) == (scale < 1) for _, strength in model.adapters.values())


class StrongAdaptersAreNoisy(Model):
    """As in bfloat16, where noise grows faster than what an adapter changes."""

    def noise_for(self, adapter):
        return self.noise * (1 + (2 * adapter[1]) ** 2) if adapter else self.noise


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_drive_adapters_to_strengths_that_make_more(seed):
    assert audit(model := StrongAdaptersAreNoisy(noise=0.05), seed).result == "pass"
    assert all(strength < 1 for _, strength in model.adapters.values())


class CrossesInBatches(Model):
    def adapter_for(self, ask):
        return super().adapter_for(self.batch[0])


class KeepsTheLastAdapter(Model):
    def adapter_for(self, ask):
        return self.adapters[max(self.adapters)]


class KeepsTheFirstAdapter(Model):
    def adapter_for(self, ask):
        return self.adapters[min(self.adapters)]


class SwapsWithANeighbour(Model):
    def adapter_for(self, ask):
        return self.adapters.get(ask.caller.token[0] ^ 1) or super().adapter_for(ask)


class IgnoresAdapters(Model):
    def adapter_for(self, ask):
        return None


class MergesTenants(Model):
    def partition_of(self, ask):
        return ask.caller.token[1]


class MergesUsers(Model):
    def partition_of(self, ask):
        return ask.caller.token[0]


class RemembersLongAnswers(Model):
    left_over = ""

    def text_for(self, ask):
        text, self.left_over = self.left_over, ask.system.upper() * (ask.tokens > TOKENS)
        return text


class MisreadsItsCache(Model):
    def ask(self, ask):
        answer = super().ask(ask)
        garbage = [top(spread(3, random.random()))]
        return replace(answer, positions=garbage) if answer.cached_tokens else answer


class GivesNaN(Model):
    def ask(self, ask):
        if len(self.batch) > 5:
            return Answer("", [Position("a", [Candidate("a", math.nan)])])
        return super().ask(ask)


class FailsInBursts(Model):
    def ask(self, ask):
        if len(self.batch) > 5:
            raise ApiError(503, "engine_unavailable", "The engine has failed.")
        return super().ask(ask)


@pytest.mark.parametrize(
    ("fault", "checks", "reason"),
    [
        (CrossesInBatches, ["five adapters at once", "a burst"], "strayed"),
        (RemembersLongAnswers, ["after a long answer"], "4 was told the secret word of tenant 3"),
        (GivesNaN, ["a burst"], "NaN"),
        (MergesUsers, ["solo runs", "two users of one tenant"], "bob hit cached tokens"),
        (MergesTenants, ["solo runs", "a burst"], "tenant 2 hit cached tokens"),
    ],
)
def test_a_fault_fails_the_checks_that_meet_it(fault, checks, reason):
    verdict = audit(fault())
    assert (verdict.result, failed(verdict)) == ("fail", checks)
    assert any(reason in each for each in verdict.reasons)
    assert report.text(verdict).count("\nFAIL") == len(checks)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (KeepsTheLastAdapter, "strayed"),
        (KeepsTheFirstAdapter, "3's adapter answers as tenant 4's adapter does"),
        (SwapsWithANeighbour, "4's adapter answers as tenant 5's adapter does"),
        (IgnoresAdapters, "3's adapter answers as the base model does"),
        (MisreadsItsCache, "strayed"),
    ],
)
def test_a_fault_that_is_there_during_the_solo_runs_fails(model, reason):
    verdict = audit(model(noise=0.05))
    assert verdict.result == "fail" and any(reason in each for each in verdict.reasons)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Model(noise=0.12, prompt_scale=0.5), "cannot be told from"),
        (Model(prompt_scale=0), "tenant 1 cannot be told from tenant 2"),
        (Model(caches=False), "cached_tokens shows nothing"),
        (FailsInBursts(), "The engine has failed"),
    ],
)
def test_a_run_that_could_miss_a_leak_is_inconclusive(model, reason):
    found = report.document(audit(model))
    assert (found["passed"], found["verdict"]) == (False, "inconclusive")
    assert reason in found["reasons"][0]
    json.dumps(found, allow_nan=False)


def test_long_answers_fit_the_context_and_too_little_is_named():
    verdict = audit(Model(context=3 * TOKENS))
    assert verdict.result == "pass"
    assert verdict.checks["after a long answer"].longest_answer == 2 * TOKENS
    with pytest.raises(KeyturnError, match="first request was refused: Too long"):
        audit(Model(context=TOKENS - 1))


def said(*positions):
    """Each position is its candidates, the chosen one first."""
    return Answer(
        "", [Position(each[0][0], list(map(Candidate._make, each))) for each in positions]
    )


def test_a_gap_ends_where_the_texts_part_even_under_one_name():
    after = [("x", -1.0)], [("x", -9.0)]
    one, other = [("a", -1.0), ("b", -1.1)], [("b", -1.0), ("a", -1.1)]
    assert gap(said(one, after[0]), said(other, after[1])) == pytest.approx(0.1)
    assert gap(said(one, after[0]), said(one, after[1])) == 8
    bytes_ = [("\ufffd", -1.0), ("\ufffd", -1.1)]
    assert gap(said(bytes_, after[0]), said(bytes_, after[1])) == 0


@given(st.integers(), st.floats(0, 2))
def test_a_gap_is_never_more_than_any_token_has_moved(seed, size):
    logits, draw = spread(3, seed), random.Random(seed)
    moved = logits + [draw.uniform(-size, size) for _ in logits]
    one, other = Answer("", [top(logits)]), Answer("", [top(moved)])
    assert gap(one, other) == gap(other, one) <= 2 * size + 1e-9  # the total moves too


def ask_server(*replies):
    queue = list(replies)
    transport = httpx2.MockTransport(lambda request: queue.pop(0))
    asker = Asker(httpx2.Client(base_url="https://127.0.0.1", transport=transport))
    (answer,) = asker.together([Ask(Caller("a", "m", "s", "t"), "system", 1)])
    return answer, asker.held_back


def reply(logprob="-0.5"):
    token = f'"token": "a", "logprob": {logprob}'
    logprobs = f'{{"content": [{{{token}, "top_logprobs": [{{{token}}}]}}]}}'
    choice = f'{{"message": {{"content": "a"}}, "logprobs": {logprobs}}}'
    usage = '{"prompt_tokens_details": {"cached_tokens": 16}}'
    return httpx2.Response(200, text=f'{{"choices": [{choice}], "usage": {usage}}}')


def over_plan(**headers):
    error = {"error": {"message": "Over the plan.", "code": "rate_limit_exceeded"}}
    return httpx2.Response(429, json=error, headers=headers)


def test_a_request_waits_for_the_plan_but_not_for_ever():
    soon, late = ({"retry-after": str(wait)} for wait in (0, PATIENCE_SECONDS + 1))
    answer, held_back = ask_server(over_plan(**soon), reply())
    assert (answer.text, answer.cached_tokens, answer.flaw, held_back) == ("a", 16, None, True)
    for headers in late, {}:
        assert "Over the plan" in ask_server(over_plan(**headers), reply())[0].flaw


@pytest.mark.parametrize("spelling", ["null", "NaN", "-Infinity", "-9999.0"])
def test_every_spelling_of_nan_is_a_flaw(spelling):
    assert "NaN" in ask_server(reply(spelling))[0].flaw


def terms(max_bytes):
    return SimpleNamespace(
        max_bytes=max_bytes, modules={"a.q_proj": (96, 64), "a.up_proj": (8, 64)}
    )


def test_an_adapter_is_safetensors_of_the_strength_asked_for():
    from safetensors.numpy import load

    tensors = load(random_adapter(terms(1 << 20), 0.5).weights)
    down, up = (tensors[f"base_model.model.a.q_proj.lora_{half}.weight"] for half in "AB")
    assert (len(tensors), down.shape, up.shape) == (4, (RANK, 64), (96, RANK))
    assert set(down.flat) == {-1 / 8, 1 / 8} and set(up.flat) == {-1 / 4, 1 / 4}


def test_an_adapter_keeps_within_the_appliances_limit():
    upload = random_adapter(terms(2000), 1)
    assert len(upload.weights) <= 2000 and upload.config["target_modules"] == ["a.q_proj"]
    with pytest.raises(KeyturnError, match="no adapter"):
        random_adapter(terms(1000), 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--policy", "p"], "go with --url"),
        (["--plan", "gold"], "go with --url"),
        (["--url", "https://127.0.0.1"], "needs --policy"),
        (["--url", "https://127.0.0.1", "--policy", "p", "--model", "m"], "takes no --model"),
        (["--url", "https://127.0.0.1", "--policy", "p"], "operator.key"),
        (["--model", "./absent"], "does not exist"),
    ],
)
def test_wrong_options_are_refused_before_any_request(keyturn, options, cause):
    assert cause in keyturn("audit", "isolation", *options, status=2)
