"""The trace format: JSON Lines of time, tenant, blocks and eligible."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, TextIO

from pydantic import BaseModel, Field, GetPydanticSchema
from pydantic_core import core_schema

from keyturn.errors import InputError
from keyturn.traces.lines import records
from keyturn_policies.bill.trace import Request

MAX_BLOCKS = 50_000_000
ADVICE = (
    'A line is {"time": seconds, "tenant": "id", "blocks": [ids], "eligible": n}. To get that '
    "from RAGPulse, or from Mooncake and ServeGen, see `keyturn sharing convert --help`"
)

_ID = core_schema.union_schema(
    [
        core_schema.int_schema(strict=True),
        core_schema.str_schema(strict=True),
        core_schema.float_schema(strict=True, allow_inf_nan=False),
    ],
    mode="left_to_right",
    custom_error_type="id",
    custom_error_message="should be a number or a string",
)
Id = Annotated[int | str | float, GetPydanticSchema(lambda _type, _handler: _ID)]
Time = Annotated[float, Field(allow_inf_nan=False, ge=-1e15, le=1e15)]
Count = Annotated[int, Field(ge=0)]


class _Line(BaseModel):
    time: Time
    tenant: Id
    blocks: list[Id]
    eligible: Count


def read(path: Path) -> Iterator[Request]:
    blocks = 0
    for line in records(path, _Line, ADVICE):
        blocks += len(line.blocks)
        if blocks > MAX_BLOCKS:
            raise InputError(f"{path} has more than {MAX_BLOCKS:,} blocks")
        yield Request(line.time, str(line.tenant), line.blocks, line.eligible)


def write(requests: Iterable[Request], file: TextIO) -> None:
    encode = json.JSONEncoder(separators=(",", ":")).encode
    file.writelines(f"{encode(request._asdict())}\n" for request in requests)
