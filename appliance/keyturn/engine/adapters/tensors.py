"""A safetensors file's header and tensors, held against the model's layers.

The safetensors library wants a whole file, on a disk or in memory. Here a tensor at a time will do.
"""

import re
from dataclasses import dataclass
from math import prod
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from keyturn.engine.adapters.base import Base, quoted, refusal
from keyturn.engine.adapters.config import Config

_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_LARGEST = {"float32": 3.4e38, "bfloat16": 3.38e38, "float16": 65504.0}

Size = Annotated[int, Field(ge=0, le=1 << 40, strict=True)]


class _Entry(BaseModel):
    dtype: str
    shape: list[Size] = Field(max_length=8)
    data_offsets: tuple[Size, Size]


_Header = TypeAdapter(dict[str, _Entry | dict[str, str] | None])


@dataclass(frozen=True)
class Factor:
    """One of the two matrices whose product is added to a layer."""

    module: str
    side: str  # A, of (rank, input), or B, of (output, rank)
    shape: tuple[int, int]
    dtype: str
    scale: float

    @property
    def size(self) -> int:
        return prod(self.shape) * np.dtype(_STORED_AS[self.dtype]).itemsize

    def values(self, data: bytes, engine_dtype: str) -> NDArray[np.float32]:
        """Scaled, so that the engine has only to multiply."""
        stored = np.frombuffer(data, _STORED_AS[self.dtype])
        if self.dtype == "BF16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(all="ignore"):
            values: NDArray[np.float32] = stored.astype(np.float32) * np.float32(self.scale)
            if np.abs(values).max() <= _LARGEST[engine_dtype]:
                return values
            which = f"lora_{self.side} of {quoted(self.module)}"
            if not np.isfinite(stored).all():
                raise refusal(f"{which} holds values that are not finite (NaN or infinity)")
        raise refusal(f"{which}, once scaled, is not finite in the engine's {engine_dtype}")


def factors(header: bytes, config: Config, base: Base) -> list[Factor]:
    """In the order in which their data follows the header."""
    found: dict[tuple[str, str], Factor] = {}
    end = 0
    for name, entry in sorted(_entries(header).items(), key=lambda item: item[1].data_offsets):
        factor = _factor(name, entry, config, base)
        if entry.data_offsets != (end, end := end + factor.size):
            raise refusal(f"its file is damaged: the data of {quoted(name)} is out of place")
        if found.setdefault((factor.module, factor.side), factor) is not factor:
            raise refusal(f"it has lora_{factor.side} of {quoted(factor.module)} twice")
    if not found:
        raise refusal("it has no tensors")
    for module, side in found:
        if (module, other := "B" if side == "A" else "A") not in found:
            raise refusal(f"{quoted(module)} has a lora_{side} and no lora_{other}")
    return list(found.values())


def _entries(header: bytes) -> dict[str, _Entry]:
    try:
        listed = _Header.validate_json(header)
    except ValidationError:
        raise refusal("its file is not safetensors, or the header is damaged") from None
    listed.pop("__metadata__", None)
    entries = {name: entry for name, entry in listed.items() if isinstance(entry, _Entry)}
    if len(entries) < len(listed):
        raise refusal("its file is damaged: the header lists a tensor with no shape")
    return entries


def _factor(name: str, entry: _Entry, config: Config, base: Base) -> Factor:
    if not (match := _NAME.fullmatch(name)):
        raise refusal(f"the tensor {quoted(name)} is no lora_A or lora_B weight of a linear layer")
    module, side = match.groups()
    if module not in base.modules:
        kinds = ", ".join(dict.fromkeys(known.rpartition(".")[2] for known in base.modules))
        raise refusal(
            f"the tensor {quoted(name)} matches no layer that takes an adapter. Those are named "
            f"like {quoted(next(iter(base.modules)))}, and are {kinds}"
        )
    if entry.dtype not in _STORED_AS:
        raise refusal(f"{quoted(name)} has the dtype {quoted(entry.dtype)}, not F32, F16 or BF16")
    if (rank := config.rank(module)) > base.limits.max_rank:
        raise refusal(
            f"its rank is {rank}, and this appliance takes {base.limits.max_rank} at most"
        )
    outputs, inputs = base.modules[module]
    shape = (rank, inputs) if side == "A" else (outputs, rank)
    if tuple(entry.shape) != shape:
        raise refusal(
            f"{quoted(name)} has the shape {entry.shape}, where rank {rank} on this base model "
            f"needs {list(shape)}"
        )
    return Factor(module, side, shape, entry.dtype, config.scale(module) if side == "B" else 1)
