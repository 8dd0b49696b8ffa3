"""Quantised weights. A CPU expands them as they load, so vLLM's own kernels do not run here."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from keyturn.engine import quantisation
from keyturn.errors import KeyturnError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [32, 32]}


def configured(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
    return folder


@pytest.mark.parametrize(
    ("config", "named", "cause"),
    [
        (AWQ, None, 'set quantization = "awq"'),
        (FP8, "awq", 'set quantization = "fp8"'),
        (None, "fp8", "not quantised.*remove quantization"),
        (AWQ | {"bits": 8}, "awq", "another way.*bits"),
        (FP8 | {"kv_cache_scheme": {}}, "fp8", "another way.*kv_cache_scheme"),
        ({"quant_method": "gptq"}, None, "another way"),
    ],
)
def test_weights_must_be_what_the_settings_name(tmp_path, config, named, cause):
    with pytest.raises(KeyturnError, match=cause):
        quantisation.options(configured(tmp_path, quantization_config=config), named, "cuda")


@pytest.mark.parametrize("config", [AWQ, FP8, BLOCKS])
def test_a_gpu_is_left_to_vllms_kernels(tmp_path, config):
    model = configured(tmp_path, quantization_config=config)
    assert quantisation.options(model, config["quant_method"], "cuda") == {}


def test_experts_whose_inputs_would_share_one_scale_with_the_batch_are_refused(tmp_path):
    def options(config):
        fields = {"architectures": ["DeepseekV3ForCausalLM"], "quantization_config": config}
        return quantisation.options(configured(tmp_path, **fields), "fp8", "cuda")

    assert options(BLOCKS) == options(FP8 | {"activation_scheme": "static"}) == {}
    with pytest.raises(KeyturnError, match="largest in a batch"):
        options(FP8)


def as_awq(weight):
    """The stored tensors, packed by vLLM's own code, and the weight that they stand for."""
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import scalar_types

    rounded, whole, scales, zeros = quant_utils.quantize_weights(
        weight.T, scalar_types.uint4, AWQ["group_size"], zero_points=True
    )
    qweight, qzeros = (quant_utils.awq_pack(each, 4, *each.shape) for each in (whole, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, rounded.T


def as_fp8(weight):
    scale = weight.abs().max() / 448
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale": scale}, stored.float() * scale


def as_blocks(weight):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 32)[0] / 448
    spread = torch.kron(scales, torch.ones(32, 32))
    stored = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale_inv": scales}, stored.float() * spread


@pytest.mark.engine
@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "quantise"), [(AWQ, as_awq), (FP8, as_fp8), (BLOCKS, as_blocks)]
)
def test_quantised_weights_are_served(make_appliance, tiny_llama, tmp_path, config, quantise):
    from transformers import AutoModelForCausalLM

    model = configured(shutil.copytree(tiny_llama, tmp_path / "q"), quantization_config=config)
    plain, stored, rounded = load_file(model / "model.safetensors"), {}, {}
    for name, weight in plain.items():
        tensors, rounded[name] = (
            quantise(weight) if "_proj" in name else ({"weight": weight}, weight)
        )
        stored |= {
            name.removesuffix("weight") + kind: t.contiguous() for kind, t in tensors.items()
        }
    save_file(stored, model / "model.safetensors")
    appliance = make_appliance(model=model)
    appliance.set_table("engine", quantization=config["quant_method"], tool_parser="mistral")
    token, prompt = appliance.start().onboard("acme"), list(b"What is a lighthouse for?")

    def expected(weights):
        reference = AutoModelForCausalLM.from_pretrained(tiny_llama)
        reference.load_state_dict(weights)
        logits = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        return pytest.approx(logits[range(len(prompt) - 1), prompt[1:]].tolist(), abs=2e-3)

    answer = appliance.post(token, prompt=prompt, echo=True, logprobs=0, max_tokens=0).json()
    found = answer["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert found == expected(rounded) and found != expected(plain)

    tools = [{"type": "function", "function": {"name": "tide"}}]
    asked = {"tools": tools, "tool_choice": tools[0], "logprobs": True}
    (choice,) = appliance.post(token, "/v1/chat/completions", **asked).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "tide", "arguments": "{}"}
    written = bytes(byte for each in choice["logprobs"]["content"] for byte in each["bytes"])
    assert written.startswith(b"[TOOL_CALLS]")
