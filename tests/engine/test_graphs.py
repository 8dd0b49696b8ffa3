"""What only a GPU shows: decodes replayed from CUDA graphs, and kernels compiled at the start."""

from unittest import mock

import pytest
import torch

from keyturn.settings import AdapterSettings, SharingSettings
from keyturn_kernels.reference import rows_and_nonces
from tests.support.device import ON_CUDA, TOLERANCES
from tests.support.engines import Engine, engine_environment, running
from tests.support.models import DEEPSEEK, tiny_model

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not ON_CUDA, reason="needs an NVIDIA GPU: run `make test-gpu-engine`"),
]

# Heads as real models have them, with weights small enough that attention is still spread out.
LLAMA_3 = {"head_dim": 128, "num_attention_heads": 8, "initializer_range": 0.1}
MOONLIGHT = DEEPSEEK | {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts_per_tok": 4,  # all, so that rounding cannot choose other experts
    "initializer_range": 0.05,
}
MODELS = {
    "llama-float16": (LLAMA_3, "float16"),
    "llama-bfloat16": (LLAMA_3, "bfloat16"),
    "deepseek-float16": (MOONLIGHT, "float16"),
    "deepseek-bfloat16": (MOONLIGHT, "bfloat16"),
}
LENGTHS, ANSWER = (9, 17, 1, 130, 300), 40


@pytest.fixture(scope="module", params=MODELS)
def engine(request, tmp_path_factory):
    shape, dtype = MODELS[request.param]
    folder = tiny_model(tmp_path_factory.mktemp("tiny"), **shape)
    shipped = {"sharing": SharingSettings(), "adapters": AdapterSettings()}
    with engine_environment(), running(folder, dtype=dtype, cache_mib=64, **shipped) as local:
        yield Engine(local, folder, TOLERANCES[dtype])


def five_requests(engine, before_replay=lambda: None):
    """Their results, and the size of each graph that was replayed."""
    graphs, sizes = engine.runner.cudagraph_manager, []
    replay = graphs.run_fullgraph

    def watched(graph):
        sizes.append(graph.num_tokens)
        before_replay()
        return replay(graph)

    requests = zip("abcab", map(engine.prompt, LENGTHS), strict=True)
    with mock.patch.object(graphs, "run_fullgraph", watched):
        return engine.generate(*requests, max_tokens=ANSWER), sizes


def test_no_request_waits_for_the_compiler(engine):
    from triton import knobs

    with mock.patch.object(knobs.runtime, "jit_post_compile_hook") as compiled:
        for count in (1, 2, 3, 16, 17, 40):
            lengths = [engine.random.choice([1, 2, 16, 33, 200, 1500]) for _ in range(count)]
            requests = [(engine.random.choice("abc"), engine.prompt(n)) for n in lengths]
            engine.generate(*requests), engine.generate(*requests)
    kernels = [call.kwargs["fn"] for call in compiled.call_args_list]
    assert [each.name for each in kernels if each.module.startswith("keyturn")] == []


def test_tenants_in_one_padded_graph_answer_as_transformers_does(engine):
    results, sizes = five_requests(engine)
    assert sizes.count(8) > ANSWER // 2
    assert max(map(engine.gap, results)) < engine.tolerance


def test_control_a_replay_under_other_keys_is_wrong(engine):
    keys = engine.runner.keys
    rows = keys.key_rows
    with mock.patch.object(keys, "key_rows", rows):
        results, _ = five_requests(
            engine, lambda: setattr(keys, "key_rows", lambda given: rows(given)[::-1])
        )
    assert not engine.is_right(*results)


@pytest.mark.parametrize("counting", [True, False], ids=["as shipped", "control"])
def test_replays_repeat_no_nonce_and_their_padding_writes_nothing(engine, counting):
    def nonces():
        caches = (layer.impl.cache(layer.kv_cache) for layer in engine.runner.layers.values())
        return torch.stack([rows_and_nonces(cache)[1] for cache in caches])

    counter, before = engine.runner.keys.table.counter, nonces()
    start = counter + 1_000_000
    five_requests(engine, lambda: counting or counter.copy_(start))
    after = nonces()
    written = after[after != before]
    tokens = sum(LENGTHS) + len(LENGTHS) * (ANSWER - 1)
    assert len(written) == tokens * after[:, 0, 0].numel()
    assert (len(written.unique()) == len(written)) == counting
