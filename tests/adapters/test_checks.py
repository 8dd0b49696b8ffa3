"""What is checked before an adapter is kept, and so before the worker sees it."""

import json
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from keyturn.client.adapters import Upload
from keyturn.errors import ApiError
from tests.support.adapters import MODULES, tensors, upload
from tests.support.libraries import BASE, Engine, Owner, are_scaled

A, B, *_ = tensors()
LAYER, *_ = MODULES
GOOD = upload().weights
HEADER_END = 8 + int.from_bytes(GOOD[:8], "little")
HEADER, DATA = json.loads(GOOD[8:HEADER_END]), GOOD[HEADER_END:]


def refusal(owner, what, name="tone"):
    with pytest.raises(ApiError) as raised:
        owner.add(name, what)
    assert (raised.value.status, raised.value.code) == (400, "invalid_adapter")
    assert not owner.files and not owner.engine.worker.loads
    return str(raised.value)


def file_of(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + DATA


def with_entry(**changes):
    return file_of(HEADER | {A: HEADER[A] | changes})


def spoiled(value, name=B):
    found = tensors()
    found[name][-1, -1] = value
    return found


def renamed(old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors().items()}


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"lora_alpha": 2.0, "rank_pattern": None, "modules_to_save": []}, 0.5),
        ({"enable_lora": None, "merge_weights": False}, 2),  # of early PEFT
    ],
)
def test_the_worker_gets_the_weights_scaled(owner, config, scale):
    owner.add("tone", upload(**config))
    assert are_scaled(owner.weights("tone"), tensors(), scale)


@pytest.mark.parametrize("names", [("base_model.model.", ""), (".weight", ".default.weight")])
def test_other_trainers_spellings_of_tensors_names_are_taken(owner, names):
    owner.add("tone", upload(renamed(*names)))
    assert are_scaled(owner.weights("tone"), tensors())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_read_as_torch_writes_them(owner, dtype):
    import safetensors.torch
    import torch

    halves = {
        name: torch.tensor(each).to(getattr(torch, dtype)) for name, each in tensors().items()
    }
    owner.add("tone", Upload(upload().config, safetensors.torch.save(halves, {"format": "pt"})))
    assert are_scaled(owner.weights("tone"), {n: t.float().numpy() for n, t in halves.items()})


@pytest.mark.parametrize(
    "claimed",
    [
        *(BASE, "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "x/Llama-3.1-8B-Instruct-AWQ-INT4"),
        "/root/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f",
        *("C:\\models\\llama_3.1_8b_instruct\\", "/content/merged", "", None),
    ],
)
def test_the_base_model_may_be_a_mirror_or_a_folder(owner, claimed):
    owner.add("tone", upload(base_model_name_or_path=claimed))
    assert owner.states() == {"tone": "served"}


@pytest.mark.parametrize(
    "claimed", ["meta-llama/Llama-3.1-8B", "microsoft/phi-2", "/models/Llama-3-8B-Instruct"]
)
def test_another_base_model_is_refused_unless_the_tenant_insists(owner, claimed):
    what = upload(base_model_name_or_path=claimed)
    assert f"`{claimed}`, and this appliance serves `{BASE}`" in refusal(owner, what)
    owner.add("tone", what, any_base=True)
    assert owner.outcome("tone") == "ok"


TENSORS = {
    "wrapper": (renamed("layers", "wrapper.layers"), "matches no layer"),
    "one stray": (tensors() | tensors(modules={"model.layers.2.q": (4, 4)}), "matches no layer"),
    "lm_head": (tensors(modules={"lm_head": (256, 64)}), "matches no layer"),
    "whole weight": (tensors() | {"lm_head.weight": np.ones(1, "f4")}, "no lora_A or lora_B"),
    "wider model": (tensors(modules={LAYER: (64, 128)}), r"shape [4, 128]"),
    "transposed": (tensors() | {A: np.ones((64, 4), "f4")}, "needs [4, 64]"),
    "other rank": (tensors(rank=2), "where rank 4"),
    "half a pair": ({A: tensors()[A]}, "no lora_B"),
    "twice": (tensors() | renamed("base_model.model.", ""), "twice"),
    "none": ({}, "no tensors"),
    "integers": (tensors() | {A: np.ones((4, 64), "i4")}, "dtype `I32`"),
    "NaN": (spoiled(np.nan), "NaN or infinity"),
    "infinity": (spoiled(-np.inf, A), "NaN or infinity"),
    "overflow": (spoiled(3e38), "once scaled"),
}


@pytest.mark.parametrize(("weights", "cause"), TENSORS.values(), ids=TENSORS)
def test_tensors_that_do_not_fit_are_refused(owner, weights, cause):
    assert cause in refusal(owner, upload(weights))


def test_values_must_be_finite_in_the_engines_dtype(boot):
    assert "float16" in refusal(Owner(boot(dtype="float16")), upload(spoiled(4e4)))
    Owner(boot(dtype="bfloat16")).add("tone", upload(spoiled(4e4)))


def test_rank_and_ram_have_limits(boot):
    owner = Owner(boot(max_rank=8, ram_mib=1, modules={"big": (8, 1 << 15)}))

    def of_rank(rank):
        return upload(tensors(rank=rank, modules={"big": (8, 1 << 15)}), r=rank)

    assert "its rank is 9, and this appliance takes 8" in refusal(owner, of_rank(9))
    assert "bytes of RAM" in refusal(owner, of_rank(8))
    owner.add("tone", of_rank(7))


FILES = {
    "empty": (b"", "cut short"),
    "torch.save": (b"PK\x03\x04\x00\x00\x08\x08" + bytes(100), "not a safetensors file"),
    "GGUF": (b"GGUF\x03\x00\x00\x00" + bytes(100), "not a safetensors file"),
    "cut in the header": (GOOD[:40], "cut short"),
    "cut in the data": (GOOD[:-1], "cut short"),
    "trailer": (GOOD + b"x", "goes on"),
    "no JSON": (file_of(b"\xff{"), "header is damaged"),
    "a list": (file_of([]), "header is damaged"),
    "nested": (file_of(b'{"a":' * 100_000), "header is damaged"),
    "no shape": (file_of({A: {"dtype": "F32"}}), "no shape"),
    "negative": (with_entry(shape=[-4, -64]), "header is damaged"),
    "vast": (with_entry(shape=[1 << 40] * 8), "has the shape"),
    "overlap": (with_entry(data_offsets=[4, 1028]), "out of place"),
    "far away": (with_entry(data_offsets=[0, 1 << 40]), "out of place"),
}


@pytest.mark.parametrize(("file", "cause"), FILES.values(), ids=FILES)
def test_only_whole_safetensors_files_are_taken(owner, file, cause):
    assert cause in refusal(owner, Upload(upload().config, file))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load(file)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"task_type": "SEQ_CLS"}, "CAUSAL_LM"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "whole trained modules"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"use_next_years_method": True}, "`use_next_years_method`, which is unknown"),
        ({"r": 0}, "r: "),
        ({"r": True}, "r: "),
        ({"lora_alpha": "8"}, "lora_alpha: "),
        ({"lora_alpha": 1e300}, "once scaled"),
        ({"rank_pattern": {LAYER: 33}}, "its rank is 33"),
        ({"alpha_pattern": {"(a+)+$": 1}}, "not the full name of a layer"),
        ({"auto_mapping": "x" * (1 << 20)}, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_asks_for_more_than_plain_lora_is_refused(owner, config, cause):
    assert cause in refusal(owner, upload(**config))


def test_no_adapter_takes_a_name_of_the_base_model(owner):
    assert "name of the base model" in refusal(owner, upload(), "alias")


@pytest.fixture(scope="module")
def lasting_owner(tmp_path_factory):
    with closing(Engine(tmp_path_factory.mktemp("disk"))) as engine:
        yield Owner(engine)


def is_refused_or_served_finite(owner, body):
    try:
        stored = owner.send(body)
    except ApiError as error:
        return error.code == "invalid_adapter"
    owner.hold(owner.holdings.adding(owner.name_id("tone"), stored))
    return all(np.isfinite(each).all() for each in owner.weights("tone").values())


@given(st.dictionaries(st.integers(0, len(GOOD) - 1), st.integers(0, 255), max_size=3))
def test_a_file_with_changed_bytes_is_refused_or_served_finite(lasting_owner, changes):
    file = bytes(changes.get(place, byte) for place, byte in enumerate(GOOD))
    body = lasting_owner.body("tone", Upload(upload().config, file))
    assert is_refused_or_served_finite(lasting_owner, body)


numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.just(10**400)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just(LAYER), inner),
    max_leaves=3,
)
KEYS = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "base_model_name_or_path", "bias"]


@given(st.dictionaries(st.sampled_from(KEYS), values, max_size=2))
def test_any_config_is_refused_or_served_finite(lasting_owner, config):
    assert is_refused_or_served_finite(lasting_owner, lasting_owner.body("tone", upload(**config)))
