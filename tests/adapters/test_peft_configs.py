"""adapter_config.json as the installed PEFT writes it."""

import dataclasses
import json

import pytest

from keyturn.engine.adapters import config
from keyturn.errors import ApiError
from tests.support.adapters import upload


@pytest.fixture
def saved(tmp_path):
    import peft

    def save(kind="Lora", **options):
        getattr(peft, f"{kind}Config")(**options).save_pretrained(tmp_path)
        return dataclasses.replace(
            upload(), config=json.loads((tmp_path / "adapter_config.json").read_text())
        )

    return save


def test_each_of_its_settings_is_known(saved):
    known = {*config.Config.model_fields, *config._HARMLESS, *config._UNSERVED}
    assert {*saved().config} <= known


@pytest.mark.filterwarnings("ignore:.*eva_config")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "lora_dropout": 0.05},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0, 1], "use_rslora": True},
        *({"init_lora_weights": init} for init in (False, *config._PLAIN_INITS)),
    ],
    ids=str,
)
def test_plain_lora_is_taken(owner, saved, options):
    owner.add("tone", saved(r=4, **options))
    assert owner.outcome("tone") == "ok"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "a bias"),
        ({"trainable_token_indices": [0]}, "trained embeddings"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "replicated"),
        ({"alora_invocation_tokens": [1]}, "activated"),
        ({"target_parameters": ["experts.down_proj"]}, "bare parameters"),
        ({"init_lora_weights": "olora"}, "unchanged model"),
        ({"kind": "LoHa"}, "only LORA"),
        ({"kind": "PromptTuning"}, "only LORA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_its_other_methods_are_refused_by_name(owner, saved, options, cause):
    with pytest.raises(ApiError, match=cause):
        owner.add("tone", saved(**options))
