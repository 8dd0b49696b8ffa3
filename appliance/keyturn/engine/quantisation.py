"""Which quantised weights may be served. vLLM would take any of its methods from the model's files.

Only weights and activations are quantised. The cache's type and scales are the backend's own.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from keyturn.engine.architectures import WITH_EXPERTS
from keyturn.errors import KeyturnError
from keyturn.files import read_json


class _Method(BaseModel):
    model_config = ConfigDict(extra="forbid")

    modules_to_not_convert: list[str] | None = None


class Awq(_Method):
    quant_method: Literal["awq"]
    bits: Literal[4]
    group_size: int
    zero_point: Literal[True]
    version: Literal["gemm", "GEMM"] = "gemm"
    # What transformers saves for its own kernels.
    backend: Literal["autoawq", "auto"] = "autoawq"
    do_fuse: bool = False
    exllama_config: None = None
    fuse_max_seq_len: int | None = None
    modules_to_fuse: None = None


class Fp8(_Method):
    quant_method: Literal["fp8"]
    activation_scheme: Literal["dynamic", "static"]
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    ignored_layers: list[str] | None = None


class _ModelConfig(BaseModel):
    architectures: list[str] = []
    quantization_config: Annotated[Awq | Fp8, Field(discriminator="quant_method")] | None = None
    compression_config: None = None  # vLLM reads this in place of the other


def method_of(model: Path) -> Awq | Fp8 | None:
    return _config(model).quantization_config


def _config(model: Path) -> _ModelConfig:
    try:
        if (model / "hf_quant_config.json").exists():
            raise KeyturnError("it has hf_quant_config.json")
        return read_json(model.resolve() / "config.json", _ModelConfig)
    except KeyturnError as error:
        raise KeyturnError(
            f"the model is quantised in another way than 4-bit AWQ or FP8: {error}"
        ) from None


def options(model: Path, named: str | None, device: str) -> dict[str, Any]:
    """vLLM's, once the weights are known to be what the settings name."""
    method = (config := _config(model)).quantization_config
    if (found := method and method.quant_method) != named:
        remedy = f'set quantization = "{found}"' if found else "remove quantization"
        raise KeyturnError(
            f"the model's weights are {found or 'not quantised'}: under [engine], {remedy}"
        )
    if method and device == "cpu":  # vLLM's kernels for them need a GPU
        return {"load_format": "keyturn_expanded", "hf_overrides": {"quantization_config": None}}
    if isinstance(method, Fp8) and _scales_experts_by_batch(method, config.architectures):
        raise KeyturnError(
            "with these FP8 weights, vLLM would scale the experts' inputs by the largest in a "
            "batch, so one tenant's request could change another's answer. Use weights with "
            "`weight_block_size`, or with a static `activation_scheme`"
        )
    return {}


def _scales_experts_by_batch(method: Fp8, architectures: list[str]) -> bool:
    has_experts = not WITH_EXPERTS.isdisjoint(architectures)
    return has_experts and method.activation_scheme == "dynamic" and not method.weight_block_size
