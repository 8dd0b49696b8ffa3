"""Which models may be served. Some of vLLM's write the cache themselves, past any backend."""

from pathlib import Path

from pydantic import BaseModel

from keyturn.errors import KeyturnError
from keyturn.files import read_json

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


class _ModelConfig(BaseModel):
    architectures: list[str]


def check_architecture(model: Path) -> None:
    named = read_json(model.resolve() / "config.json", _ModelConfig).architectures
    if len(named) != 1 or named[0] not in ARCHITECTURES:
        raise KeyturnError(
            f"the model's architecture, {' and '.join(named) or 'unnamed'}, could bypass the "
            f"protected cache. These are served: {', '.join(ARCHITECTURES)}"
        )
