"""Random LoRA adapters for any model, written as safetensors with no tensor library."""

import json
import math
import random
import struct
from typing import Any

from keyturn.client.adapters import Upload
from keyturn.errors import KeyturnError
from keyturn.protocol.adapters import Terms

RANK = 4
VALUE_BYTES = 2
ENTRY_BYTES = 256  # of the header, for each tensor beside its module's name


def random_adapter(terms: Terms, strength: float) -> Upload:
    """Adds to each module's output a vector whose entries are `strength` times its input's."""
    header: dict[str, Any] = {}
    data, modules = bytearray(), _modules_that_fit(terms)
    for module, (outputs, inputs) in modules.items():
        halves = ("A", RANK, inputs, 1.0), ("B", outputs, RANK, strength)
        for half, rows, columns, scale in halves:
            start = len(data)
            data += _signs(rows * columns, scale / math.sqrt(columns))
            header[f"base_model.model.{module}.lora_{half}.weight"] = {
                "dtype": "F16",
                "shape": [rows, columns],
                "data_offsets": [start, len(data)],
            }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(modules)}
    return Upload(config=config, weights=struct.pack("<Q", len(text)) + text + data)


def _modules_that_fit(terms: Terms) -> dict[str, tuple[int, int]]:
    room, modules = terms.max_bytes, {}
    for module, shape in terms.modules.items():
        room -= RANK * sum(shape) * VALUE_BYTES + 2 * (len(module) + ENTRY_BYTES)
        if room < 0:
            break
        modules[module] = shape
    if not modules:
        raise KeyturnError("this appliance takes no adapter that is large enough to test")
    return modules


def _signs(count: int, size: float) -> bytearray:
    """`size` or its negative, at random, in float16. They differ in the high byte's top bit."""
    low, high = struct.pack("<e", size)
    values = bytearray([low, high]) * count
    values[1::2] = random.randbytes(count).translate(bytes([high, high | 0x80]) * 128)
    return values
