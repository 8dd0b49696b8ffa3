"""Mooncake's prompts (kvcache-ai/Mooncake), dealt to ServeGen's clients (alibaba/ServeGen)."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from random import Random

from pydantic import BaseModel, Field, ValidationError

from keyturn.errors import InputError, explain
from keyturn.sheets import read_rows
from keyturn.traces.jsonl import Count, Time
from keyturn.traces.lines import records
from keyturn_policies.bill.trace import Request
from keyturn_policies.sharing import ITEM_TOKENS

BLOCKS_PER_ID = 512 // ITEM_TOKENS


class _Line(BaseModel):
    timestamp: Time  # in milliseconds
    input_length: Count
    hash_ids: list[int]


class _Client(BaseModel):
    model: str
    client: str
    share: float = Field(ge=0, le=1)


def read_shares(path: Path, model: str) -> dict[str, float]:
    """Each client's share of that model's requests."""
    rows, clients = read_rows(path), []
    for line, cells in rows[1:]:
        headings = map(str.lower, rows[0][1])
        try:
            clients.append(_Client.model_validate(dict(zip(headings, cells, strict=False))))
        except ValidationError as error:
            raise InputError(f"{path}, line {line}: {explain(error)}") from None
    shares = {each.client: each.share for each in clients if each.model == model and each.share}
    if not shares:
        models = ", ".join(sorted({each.model for each in clients if each.share})) or "none"
        raise InputError(f"{path} has no clients of {model}; its models: {models}")
    return shares


def convert(path: Path, shares: Mapping[str, float], eligible: int, seed: int) -> Iterator[Request]:
    """Requests whose first two ids agree count as a conversation, and go to one tenant."""
    random, clients, weights = Random(seed), list(shares), list(accumulate(shares.values()))
    tenants: dict[tuple[int, ...], str] = {}
    for line in records(path, _Line, "Is this one of Mooncake's traces?"):
        if (conversation := tuple(line.hash_ids[:2])) not in tenants:
            [tenants[conversation]] = random.choices(clients, cum_weights=weights)
        blocks = [
            BLOCKS_PER_ID * each + part for each in line.hash_ids for part in range(BLOCKS_PER_ID)
        ][: line.input_length // ITEM_TOKENS]
        yield Request(
            line.timestamp / 1000, tenants[conversation], blocks, min(eligible, len(blocks))
        )
