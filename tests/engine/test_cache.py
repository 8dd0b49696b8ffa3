"""The real vLLM in this process, beside transformers, in float32."""

import gc
import os
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from flask import Flask

from keyturn.engine import launch
from keyturn.engine.keyring import request_fields
from keyturn.model_files import link_model
from keyturn.settings import EngineSettings, Settings
from keyturn_kernels import reference
from tests.support.models import SMOLLM2, tiny_model

pytestmark = pytest.mark.engine

TOLERANCE = 1e-3
CHUNK = 64
TINY = {
    "llama": {},
    "mistral, sliding window": {"family": "Mistral", "sliding_window": 24},
    "qwen2": {"family": "Qwen2"},
    "qwen3, head size 96": {"family": "Qwen3", "head_dim": 96},
}
only_llama = pytest.mark.parametrize("engine", ["llama"], indirect=True)


class Engine:
    def __init__(self, folder, cache_mib):
        from transformers import AutoModelForCausalLM
        from vllm import LLM

        settings = EngineSettings(max_context=512, max_batch_tokens=CHUNK, cache_mib=cache_mib)
        self.llm = LLM(**launch.engine_options(folder, settings))
        self.plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.runner = self.llm.llm_engine.model_executor.driver_worker.model_runner
        self.random = random.Random(0)
        for tenant in "abc":
            self.llm.collective_rpc("load_key", args=(tenant, tenant.encode() * 32))

    def prompt(self, length):
        return [self.random.randrange(3, 256) for _ in range(length)]

    def generate(self, *requests, partition=None, **sampling):
        """Each request is a tenant and a prompt. `partition` crosses it with another's blocks."""
        from vllm import SamplingParams

        options = {"max_tokens": 4, "temperature": 0, "logprobs": 5, "ignore_eos": True} | sampling
        prompts, parameters = [], []
        for tenant, prompt in requests:
            salt = request_fields(partition or tenant, "")["cache_salt"]
            prompts.append({"prompt_token_ids": prompt, "cache_salt": salt})
            key = request_fields(tenant, "")["vllm_xargs"]
            parameters.append(SamplingParams(extra_args=key, **options))
        return self.llm.generate(prompts, parameters, use_tqdm=False)

    @torch.no_grad()
    def gap(self, result):
        """The largest distance from transformers' log-probabilities."""
        answer = result.outputs[0]
        logits = self.plain(torch.tensor([[*result.prompt_token_ids, *answer.token_ids]])).logits
        expected = logits[0, len(result.prompt_token_ids) - 1 : -1].log_softmax(-1)
        gaps = [
            found.logprob - row[token].item()
            for row, step in zip(expected, answer.logprobs, strict=True)
            for token, found in step.items()
        ]
        return torch.tensor(gaps).abs().max()  # torch's max, since it does not drop a NaN


@pytest.fixture(scope="module")
def environment():
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as private:
        models = Path(private) / "smollm2"
        link_model(Settings(model=SMOLLM2, operator=f"ed25519:{'0' * 64}"), Path(private), models)
        launch.prepare_environment(Path(private))
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # vLLM inspects the globals of every loaded module, and Flask's raise outside a request.
        with Flask(__name__).test_request_context():
            yield models


@pytest.fixture(scope="module", params=[*TINY, "smollm2"])
def engine(request, environment, tmp_path_factory):
    if request.param == "smollm2":
        made = Engine(environment, cache_mib=64)
    else:
        folder = tiny_model(tmp_path_factory.mktemp("tiny"), **TINY[request.param])
        made = Engine(folder, cache_mib=1 if request.param == "llama" else 16)
    yield made
    made.llm.llm_engine.engine_core.shutdown()
    gc.collect()


@pytest.fixture
def steps(monkeypatch):
    """The sequences and signs of each call of the attention kernel."""
    seen, attend = [], reference.attend

    def watched(cache, queries, sequences, signs, *others):
        seen.append(SimpleNamespace(sequences=sequences, signs=signs))
        return attend(cache, queries, sequences, signs, *others)

    monkeypatch.setattr(reference, "attend", watched)
    return seen


def test_alone(engine):
    (result,) = engine.generate(("a", engine.prompt(21)))
    assert engine.gap(result) < TOLERANCE


def test_in_a_batch_of_mixed_tenants(engine, steps):
    results = engine.generate(
        *((t, engine.prompt(n)) for t, n in zip("abca", (9, 17, 1, 30), strict=True))
    )
    assert max(len(step.signs.unique(dim=0)) for step in steps) == 3
    assert all(engine.gap(result) < TOLERANCE for result in results)


def test_with_chunked_prefill(engine, steps):
    results = engine.generate(("a", engine.prompt(150)), ("b", engine.prompt(70)))
    assert max(len(step.signs) for step in steps) == CHUNK
    assert all(engine.gap(result) < TOLERANCE for result in results)


def test_after_a_hit_which_no_other_tenant_gets(engine):
    prompt = engine.prompt(50)
    results = [engine.generate((tenant, prompt))[0] for tenant in "aab"]
    assert [result.num_cached_tokens for result in results] == [0, 48, 0]
    assert all(engine.gap(result) < TOLERANCE for result in results)


def test_a_read_under_another_key_is_unrelated(engine):
    prompt = engine.prompt(50)
    engine.generate(("a", prompt))
    for reader, is_related in (("b", False), ("never released", False), ("a", True)):
        (result,) = engine.generate((reader, prompt), partition="a")
        assert result.num_cached_tokens == 48
        assert engine.gap(result) < TOLERANCE if is_related else engine.gap(result) > 0.5


def likeness(rows, others):
    return torch.cosine_similarity(rows, others, dim=-1).abs().mean()


@pytest.mark.parametrize("rotating", [True, False], ids=["as shipped", "control"])
def test_stored_rows_differ_from_plain_ones_and_between_tenants(engine, monkeypatch, rotating):
    if not rotating:
        for name in ("rotate", "unrotate"):
            monkeypatch.setattr(reference, name, lambda rows, signs: rows)
    prompt, writes, write = engine.prompt(20), [], reference.write

    def watched(cache, keys, values, slots, signs):
        write(cache, keys, values, slots, signs)
        writes.append((cache, slots.clone()))

    def stored(tenant):
        """`[layers, tokens, heads, K or V, size]`, read back from the pool."""
        writes.clear()
        engine.generate((tenant, prompt), max_tokens=1)
        rows = [cache.transpose(1, 2)[slots // 16, slots % 16] for cache, slots in writes]
        return torch.stack(rows).unflatten(-1, (2, -1))

    monkeypatch.setattr(reference, "write", watched)
    a, b = stored("a"), stored("b")
    with torch.no_grad():
        layers = engine.plain(torch.tensor([prompt])).past_key_values.layers
    plain = torch.stack([torch.stack([x.keys[0], x.values[0]], -2) for x in layers]).transpose(1, 2)
    for rows, others in ((a, plain), (b, plain), (a, b)):
        for layer, other in zip(rows, others, strict=True):
            for part in (0, 1):
                alike = likeness(layer[:, :, part], other[:, :, part])
                assert alike < 0.5 if rotating else alike > 0.999


@only_llama
def test_after_preemption(engine, monkeypatch):
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "_preempt_request", mock.Mock(wraps=scheduler._preempt_request))
    results = engine.generate(*((t, engine.prompt(250)) for t in "abcabca"), max_tokens=80)
    assert scheduler._preempt_request.called
    assert all(engine.gap(result) < TOLERANCE for result in results)


@only_llama
def test_a_finished_requests_key_leaves_the_device(engine):
    for _ in range(2):
        engine.generate(("a", engine.prompt(5)), ("b", engine.prompt(5)), ("c", engine.prompt(5)))
    engine.generate(("a", engine.prompt(5)))  # the worker learns of an end with the next step
    assert engine.runner.key_table.signs[0].flatten(1).any(1).sum() <= 1


@only_llama
def test_sampling_follows_the_distribution_and_the_seed(engine):
    prompt = engine.prompt(8)
    options = {"max_tokens": 1, "temperature": 0.7, "logprobs": None, "seed": 1}
    (many,) = engine.generate(("a", prompt), n=400, **options)
    tokens = torch.tensor([answer.token_ids[0] for answer in many.outputs])
    with torch.no_grad():
        expected = (engine.plain(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1)
    assert (tokens.bincount(minlength=256) / 400 - expected).abs().max() < 0.06
    (again,) = engine.generate(("b", prompt), n=5, **options)
    assert [answer.token_ids[0] for answer in again.outputs] == tokens[:5].tolist()


@only_llama
def test_a_layer_outside_the_backend_is_refused(engine):
    from keyturn.engine.worker import protected_layers

    layers = engine.runner.compilation_config.static_forward_context
    assert len(protected_layers(layers)) == 2
    with pytest.raises(RuntimeError, match="stock would bypass"):
        protected_layers(layers | {"stock": SimpleNamespace(impl=object())})
