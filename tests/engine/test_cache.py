"""The real vLLM in this process, beside transformers in float32."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from keyturn_kernels.attention import Attention
from keyturn_kernels.interface import NO_KEY
from keyturn_kernels.reference import rows_and_nonces
from tests.support.device import ENGINE, ON_CUDA, TOLERANCES
from tests.support.engines import Engine, engine_environment, running
from tests.support.kernels import kernels_named
from tests.support.models import DEEPSEEK, tiny_model

pytestmark = pytest.mark.engine

CHUNK = 64
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
MODELS = {
    "llama": ({}, {"cache_mib": 1}),
    "llama, rotated": ({}, {"mode": "rotated"}),
    "llama, fp8": ({}, {"cache_dtype": "fp8"}),
    "mistral, sliding window": ({"family": "Mistral", "sliding_window": 24}, {}),
    "qwen2, one window": ({"family": "Qwen2", **MIXED_WINDOWS}, {}),
    "qwen3, head size 96, float16": ({"family": "Qwen3", "head_dim": 96}, {"dtype": "float16"}),
    "deepseek": (DEEPSEEK, {}),
    "deepseek, fp8": (DEEPSEEK | {"first_k_dense_replace": 2}, {"cache_dtype": "fp8"}),
    "smollm2": (None, {"cache_mib": 64}),
}


def on(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


@pytest.fixture(scope="module")
def smollm2():
    with engine_environment() as folder:
        yield folder


@pytest.fixture(scope="module", params=MODELS)
def engine(request, smollm2, tmp_path_factory):
    shape, settings = MODELS[request.param]
    folder = smollm2 if shape is None else tiny_model(tmp_path_factory.mktemp("tiny"), **shape)
    tolerance = TOLERANCES[settings.get("cache_dtype") or (ENGINE | settings)["dtype"]]
    settings = {"max_context": 512, "max_batch_tokens": CHUNK, "cache_mib": 16} | settings
    with running(folder, **settings) as local:
        yield Engine(local, folder, tolerance)


@contextmanager
def watching(after_write=lambda write: None):
    """Each write: its batch, and copies of what it stored. A graph would hide it, so none runs."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    writes, write = [], Attention.write

    def watched(attention, batch, *parts):
        write(attention, batch, *parts)
        cache, place = attention.cache, (batch.slots // 16, batch.slots % 16)
        rows, nonces = rows_and_nonces(cache)
        writes.append(
            SimpleNamespace(
                cache=cache,
                batch=replace(batch, key_rows=batch.key_rows.clone(), slots=batch.slots.clone()),
                plain=torch.cat(parts, -1),
                rows=rows[place],
                nonces=nonces[place] if cache.layout.sealed else None,
            )
        )
        after_write(writes[-1])

    no_graphs = mock.patch.object(
        CudaGraphManager, "_graphs_captured", property(lambda _: False), create=True
    )
    with mock.patch.object(Attention, "write", watched), no_graphs:
        yield writes


@pytest.fixture
def writes():
    with watching() as seen:
        yield seen


def test_alone(engine):
    assert engine.is_right(*engine.generate(("a", engine.prompt(21))))


def test_in_a_batch_of_mixed_tenants(engine, writes):
    prompts = [engine.prompt(length) for length in (9, 17, 1, 30)]
    assert engine.is_right(*engine.generate(*zip("abca", prompts, strict=True)))
    assert max(len(write.batch.key_rows) for write in writes) == 4


def test_with_chunked_prefill_beside_a_decode(engine, writes):
    results = engine.generate(("a", engine.prompt(10)), ("b", engine.prompt(150)))
    kinds = {(write.batch.longest_chunk, write.batch.has_context) for write in writes}
    assert kinds >= {(CHUNK - 10, False), (CHUNK - 1, True), (1, True)}
    assert engine.is_right(*results)


def test_after_a_hit_which_no_other_tenant_gets(engine):
    prompt = engine.prompt(50)
    results = [engine.generate((tenant, prompt))[0] for tenant in "aab"]
    assert [result.num_cached_tokens for result in results] == [0, 48, 0]
    assert engine.is_right(*results)


def test_a_read_under_another_key_is_unrelated_and_harms_no_neighbour(engine):
    prompt = engine.prompt(50)
    engine.generate(("a", prompt))
    results = engine.generate(*((t, prompt) for t in ("b", "never released", "a")), partition="a")
    assert [result.num_cached_tokens for result in results] == [48] * 3
    assert not engine.gap(results[0]) < 1 and not engine.gap(results[1]) < 1
    assert engine.is_right(results[2])


def test_stored_rows_are_unlike_plain_ones_and_keep_norms_only_if_not_sealed(engine, writes):
    prompt = engine.prompt(20)
    engine.generate(("a", prompt), max_tokens=1)
    for write in writes:
        stored, plain = write.rows.view(write.cache.layout.dtype).double(), write.plain.double()
        assert torch.cosine_similarity(stored, plain, -1).nan_to_num().abs().mean() < 0.5
        kept = (stored.norm(dim=-1) / plain.norm(dim=-1) - 1).abs() < 0.05
        assert kept.double().mean() < 0.2 if write.cache.layout.sealed else kept.all()
    assert len(writes) == len(engine.runner.layers)


@on("llama", "deepseek")
@pytest.mark.skipif(ON_CUDA, reason="on a GPU, every test runs them")
def test_the_triton_kernels_under_the_interpreter(engine, monkeypatch):
    prompt = engine.prompt(35)
    engine.generate(("a", prompt))
    triton = mock.Mock(wraps=kernels_named("gpu")[0])
    for layer in engine.runner.layers.values():
        monkeypatch.setattr(layer.impl, "kernels", triton)
    results = engine.generate(("a", prompt), ("b", engine.prompt(5)), max_tokens=3)
    assert results[0].num_cached_tokens == 32 and engine.is_right(*results)
    assert triton.write.called and triton.attend_cached.called and triton.attend_new.called


@on("llama")
@pytest.mark.parametrize("counting", [True, False], ids=["as shipped", "control"])
def test_preemption_and_block_reuse_repeat_no_nonce(engine, monkeypatch, counting):
    counter, scheduler = engine.runner.keys.table.counter, engine.scheduler
    monkeypatch.setattr(scheduler, "_preempt_request", mock.Mock(wraps=scheduler._preempt_request))
    start, tenants = counter.clone(), "abcabca" * (2 if ON_CUDA else 1)  # more than the cache holds
    with watching(lambda write: counting or counter.copy_(start)) as writes:
        results = engine.generate(*((t, engine.prompt(250)) for t in tenants), max_tokens=40)
    assert scheduler._preempt_request.called and engine.is_right(*results)
    slots = torch.cat([write.batch.slots for write in writes if write.cache.layer == 0])
    nonces = torch.cat([write.nonces.flatten() for write in writes])
    assert len(slots.unique()) < len(slots)
    assert (len(nonces.unique()) == len(nonces)) == counting


def rows_in_use(engine):
    table = engine.runner.keys.table
    return int((table.words.any(1) | table.signs.movedim(1, 0).flatten(1).any(1))[:-1].sum())


@on("llama")
def test_a_finished_requests_key_leaves_the_device(engine):
    with watching(lambda write: setattr(write, "in_use", rows_in_use(engine))) as writes:
        engine.generate(*((tenant, engine.prompt(5)) for tenant in "abc"))
    engine.generate(("a", engine.prompt(5)))  # the worker learns of an end with the next step
    assert (writes[0].in_use, rows_in_use(engine)) == (3, 1)


@on("llama", "deepseek")
def test_a_dropped_key_is_wiped_at_once_and_its_request_fails_alone(engine):
    worker, in_use = engine.local.worker, []
    worker.load_key("gone", b"g" * 32)
    execute = worker.execute_model

    def drop_in_mid_answer(*arguments):
        if len(in_use) == 3:
            in_use.append(rows_in_use(engine))
            worker.drop_key("gone")
        in_use.append(rows_in_use(engine))
        return execute(*arguments)

    requests = [(tenant, engine.prompt(9)) for tenant in ("gone", "b")]
    with mock.patch.object(worker, "execute_model", drop_in_mid_answer), watching() as writes:
        gone, other = engine.generate(*requests, max_tokens=8)
    assert in_use[3:5] == [2, 1]
    assert engine.is_right(other) and not engine.is_right(gone)
    assert NO_KEY not in writes[0].batch.key_rows and NO_KEY in writes[-1].batch.key_rows
    with watching() as writes:
        engine.generate(("gone", engine.prompt(9)))
    assert all(write.batch.key_rows.tolist() == [NO_KEY] for write in writes)


@on("llama")
@pytest.mark.skipif(ON_CUDA, reason="a GPU has real graphs")
def test_a_decode_padded_for_a_graph_reads_only_tensors_that_stay_in_place(engine):
    from keyturn.engine.step import StepBuilder

    build, addresses = StepBuilder.build, set()

    def padded(builder, common_prefix_len, common_attn_metadata, **options):
        given = common_attn_metadata
        if given.max_query_len == 1:
            starts = given.query_start_loc_cpu
            wider = {
                name: (x := getattr(given, name)).as_strided((size, *x.shape[1:]), x.stride())
                for name, size in [("query_start_loc", 5), ("seq_lens", 4), ("slot_mapping", 4)]
            }
            starts = torch.cat([starts, starts[-1:].repeat(5 - len(starts))])
            step = build(builder, 0, given.replace(num_reqs=4, query_start_loc_cpu=starts, **wider))
            ((tokens, batch),) = step.batches
            assert tokens == slice(4) and batch.decoding
            assert (batch.key_rows == NO_KEY).tolist() == [False, False, True, True]
            tensors = batch.starts, batch.lengths, batch.blocks, batch.key_rows, batch.slots
            addresses.add(tuple(tensor.data_ptr() for tensor in tensors))
        return build(builder, 0, given)

    with mock.patch.object(StepBuilder, "build", padded):
        engine.generate(("a", engine.prompt(5)), ("b", engine.prompt(9)))
    assert len(addresses) == 1


@on("llama")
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


@on("llama")
def test_a_layer_outside_the_backend_is_refused(engine):
    from keyturn.engine.backend import protected_layers

    layers = engine.runner.layers
    assert len(protected_layers(engine.runner.vllm_config)) == 2
    stock = mock.Mock(spec=next(iter(layers.values())), impl=object())
    config = mock.Mock(
        compilation_config=mock.Mock(static_forward_context=layers | {"stock": stock})
    )
    with pytest.raises(RuntimeError, match="stock would bypass"):
        protected_layers(config)


def test_a_model_whose_windows_vllm_would_ignore_is_refused(smollm2, tmp_path):
    model = tiny_model(tmp_path, "Qwen3", **MIXED_WINDOWS)
    with pytest.raises(RuntimeError, match="the window in config"), running(model):
        pass


@on("llama")
def test_a_penalty_counts_each_requests_own_answer(engine):
    prompts = [engine.prompt(CHUNK + 10), engine.prompt(5)]
    options = {"max_tokens": 40, "logit_bias": {7: 100, 8: 100, 9: 100}, "frequency_penalty": 2}
    for result in engine.generate(*(("a", prompt) for prompt in prompts), **options):
        answer, start = result.outputs[0].token_ids, len(result.prompt_token_ids) - 1
        logits = engine.plain(torch.tensor([[*result.prompt_token_ids, *answer]])).logits[0]
        for place, token in enumerate(answer):
            penalties = torch.tensor([2 * answer[:place].count(each) for each in (7, 8, 9)])
            assert token == 7 + (logits[start + place, 7:10] - penalties).argmax()
