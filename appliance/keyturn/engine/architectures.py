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


class _ModelConfig(BaseModel):
    architectures: list[str]


def backend_for(model: Path) -> str:
    named = read_json(model.resolve() / "config.json", _ModelConfig).architectures
    if len(named) != 1 or named[0] not in BACKENDS:
        raise KeyturnError(
            f"the model's architecture, {' and '.join(named) or 'unnamed'}, could bypass the "
            f"protected cache. These are served: {', '.join(BACKENDS)}"
        )
    return BACKENDS[named[0]]
