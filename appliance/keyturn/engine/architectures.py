"""Which models may be served. Some of vLLM's write the cache themselves, past any backend."""

from pathlib import Path

from pydantic import BaseModel

from keyturn.errors import KeyturnError
from keyturn.files import read_json

BACKENDS = {
    "DeepseekV3ForCausalLM": "KEYTURN_LATENT",
    "LlamaForCausalLM": "KEYTURN",
    "MistralForCausalLM": "KEYTURN",
    "Qwen2ForCausalLM": "KEYTURN",
    "Qwen3ForCausalLM": "KEYTURN",
}
WITH_EXPERTS = {"DeepseekV3ForCausalLM"}


class _ModelConfig(BaseModel):
    architectures: list[str]
    # These have vLLM load some other configuration, or some other model, than the one checked here.
    configuration_files: object = None
    speculators_config: object = None


def backend_for(model: Path) -> str:
    config = read_json(model.resolve() / "config.json", _ModelConfig)
    if redirections := sorted(config.model_fields_set - {"architectures"}):
        raise KeyturnError(
            f"the model's config.json has `{redirections[0]}`, which could load another model "
            "than the one that it names"
        )
    named = config.architectures
    if len(named) != 1 or named[0] not in BACKENDS:
        raise KeyturnError(
            f"the model's architecture, {' and '.join(named) or 'unnamed'}, could bypass the "
            f"protected cache. These are served: {', '.join(BACKENDS)}"
        )
    return BACKENDS[named[0]]
