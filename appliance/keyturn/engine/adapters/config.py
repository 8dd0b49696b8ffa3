"""PEFT's adapter_config.json: how to scale each layer, and whether it asks for more than LoRA."""

import math
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from keyturn.engine.adapters.base import Base, quoted, refusal
from keyturn.errors import explain

# These bear on training alone, or say what the tensors' names say too.
_HARMLESS = {
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "qalora_group_size"),
    *("megatron_config", "megatron_core", "velora_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
}
_UNSERVED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "lora_bias": "a bias in its layers",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on bare parameters, such as experts'",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# The others change the base model's weights too, or what a layer computes.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")

Rank = Annotated[int, Field(ge=1, le=1 << 20)]
Alpha = Annotated[float, Field(allow_inf_nan=False)]
_or_empty = BeforeValidator(lambda pattern: pattern or {})


class Config(BaseModel):
    """With PEFT's defaults."""

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = Field(default=None, max_length=4096)
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: Annotated[dict[str, Rank], _or_empty] = {}
    alpha_pattern: Annotated[dict[str, Alpha], _or_empty] = {}
    bias: str | None = None
    init_lora_weights: bool | str | None = True

    @classmethod
    def checked(cls, fields: Mapping[str, object], base: Base, any_base: bool) -> Self:
        try:
            config = cls.model_validate(fields, strict=True)
        except ValidationError as error:
            raise refusal(f"in adapter_config.json, {explain(error)}") from None
        config._check_kind()
        for key in sorted(fields.keys() - cls.model_fields.keys() - _HARMLESS):
            if fields[key] and key in _UNSERVED:
                raise refusal(f"it uses {_UNSERVED[key]} (`{key}`), and only plain LoRA is served")
            if fields[key]:
                raise refusal(
                    f"adapter_config.json sets {quoted(key)}, which is unknown here. If that has "
                    "no bearing on inference, delete it"
                )
        # The client spells patterns out, so that no tenant's regular expression runs here.
        if strays := sorted({*config.rank_pattern, *config.alpha_pattern} - base.modules.keys()):
            raise refusal(f"the pattern {quoted(strays[0])} is not the full name of a layer")
        claimed = config.base_model_name_or_path
        if claimed and not any_base and base.is_plainly_not(claimed):
            raise refusal(
                f"its base model is {quoted(claimed)}, and this appliance serves "
                f"{quoted(base.names[0])}. If those are the same weights, add it with --any-base"
            )
        return config

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(module, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self.alpha_pattern.get(module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _check_kind(self) -> None:
        if self.peft_type.upper() != "LORA":
            raise refusal(f"its `peft_type` is {quoted(self.peft_type)}, and only LORA is served")
        if self.task_type not in (None, "CAUSAL_LM"):
            raise refusal(f"its `task_type` is {quoted(self.task_type)}, and not CAUSAL_LM")
        if self.bias not in (None, "none"):
            raise refusal("it trains the model's biases (`bias`), and only plain LoRA is served")
        if isinstance(init := self.init_lora_weights, str) and init.lower() not in _PLAIN_INITS:
            raise refusal(
                f"with `init_lora_weights` {quoted(init)} it is no plain LoRA over the unchanged "
                "model. Save it again with PEFT's `path_initial_model_for_weight_conversion`"
            )
