"""RAGPulse (flashserve/RAGPulse): a week of retrieval-augmented questions, in chunks of text."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field

from keyturn.errors import InputError
from keyturn.traces.jsonl import Time
from keyturn.traces.lines import records
from keyturn_policies.bill.trace import Request
from keyturn_policies.sharing import ITEM_TOKENS

ADVICE = "Is this RAGPulse's data folder?"
TABLES = {
    "1_sys_prompt": "sys_prompt_id",
    "2_passages": "passage_id",
    "3_history": "history_id",
    "4_user_input": "user_input_id",
    "5_web_search": "web_search_id",
}

Piece = tuple[int, int]  # a chunk, and the token in it at which the piece starts


class _Chunk(BaseModel):
    id: int = Field(validation_alias=AliasChoices(*TABLES.values()))
    token_length: Annotated[int, Field(ge=0, le=512)]


class _Prompt(BaseModel):
    """In the order in which the authors' replay joins them."""

    sys_prompt: list[int]
    passages_ids: list[int]
    history: list[int]
    web_search: list[int]
    user_input: list[int]


class _Line(BaseModel):
    timestamp: Time
    session_id: str
    hash_ids: _Prompt


def convert(folder: Path, passages: bool = False) -> Iterator[Request]:
    """Conversations are the tenants. The system prompt is eligible, and the passages if asked."""
    lines = records(_table(folder, "0_trace"), _Line, ADVICE)
    lengths = {
        chunk.id: chunk.token_length
        for name in TABLES
        for chunk in records(_table(folder, name), _Chunk, ADVICE)
    }
    ids: dict[tuple[Piece, ...], int] = {}
    for line in lines:
        prompt = line.hash_ids
        chunks = [chunk for _, part in prompt for chunk in part]
        if unknown := [chunk for chunk in chunks if chunk not in lengths]:
            raise InputError(f"{folder}: no table gives the length of chunk {unknown[0]}")
        cut = _cut((chunk, lengths[chunk]) for chunk in chunks)
        blocks = [ids.setdefault(pieces, len(ids)) for pieces in cut]
        leading = prompt.sys_prompt + (prompt.passages_ids if passages else [])
        eligible = sum(lengths[chunk] for chunk in leading) // ITEM_TOKENS
        yield Request(line.timestamp, line.session_id, blocks, eligible)


def _table(folder: Path, name: str) -> Path:
    for path in sorted(folder.glob(f"{name}.jsonl*")):
        return path
    raise InputError(f"there is no {name}.jsonl or {name}.jsonl.gz in {folder}. {ADVICE}")


def _cut(chunks: Iterable[tuple[int, int]]) -> Iterator[tuple[Piece, ...]]:
    """Whole blocks, each as the pieces of chunks that fill it."""
    pieces: list[Piece] = []
    room = ITEM_TOKENS
    for chunk, length in chunks:
        start = 0
        while start < length:
            pieces.append((chunk, start))
            taken = min(room, length - start)
            start, room = start + taken, room - taken
            if not room:
                yield tuple(pieces)
                pieces, room = [], ITEM_TOKENS
