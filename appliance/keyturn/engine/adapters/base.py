"""The model that adapters must fit."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from keyturn.errors import ApiError
from keyturn.settings import AdapterSettings

# Words by which mirrors and quantised copies of one model differ.
_PACKAGING = re.compile(
    r"\b(?:meta|hf|unsloth|bnb|awq|gptq|quantized|dynamic|[48]bit|(?:b?fp?|int)\d+|w\d+a\d+)\b"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_CACHE = re.compile(r"models--[^/]*--([^/]+)")
_SIZE = re.compile(r"\d[bm]\b")


@dataclass(frozen=True)
class Base:
    names: Sequence[str]  # all that it is known by, the served one first
    modules: Mapping[str, tuple[int, int]]  # the sizes of each one's output and input
    dtype: str
    limits: AdapterSettings

    def ram_bytes(self, weights: int) -> int:
        return weights * (4 if self.dtype == "float32" else 2)

    def is_plainly_not(self, claimed: str) -> bool:
        """A folder such as `/content/merged` names no model, and there the shapes decide."""
        names_a_model = _HUB_NAME.fullmatch(claimed) or _SIZE.search(_last_part(claimed))
        return bool(names_a_model) and _essence(claimed) not in map(_essence, self.names)


def refusal(cause: str) -> ApiError:
    return ApiError(400, "invalid_adapter", f"The adapter was refused: {cause}.")


def quoted(text: object) -> str:
    return f"`{str(text)[:120]}`"


def _last_part(name: str) -> str:
    path = name.lower().replace("\\", "/").rstrip("/")
    cached = _HUB_CACHE.search(path)
    return (cached[1] if cached else path.rpartition("/")[2]).replace("_", "-")


def _essence(name: str) -> str:
    return re.sub(r"\W", "", _PACKAGING.sub("", _last_part(name)))
