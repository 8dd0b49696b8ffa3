"""Putting tools before the model: through its chat template if that can, or else in plain words."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from keyturn.engine.chat.formats import FORMATS, HERMES, CallFormat

Json = dict[str, Any]
Apply = Callable[[list[Json], list[Json] | None], str]  # the template, on messages and tools

_QUESTION = {"role": "user", "content": "?"}
_TOOL = {"name": "heron", "description": "A bird.", "parameters": {"type": "object"}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "heron", "arguments": {"a": 1}}}
_ROUND: list[Json] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "egret", "tool_call_id": _CALL["id"]},
]


@dataclass(frozen=True)
class Template:
    format: CallFormat = HERMES
    knows_tools: bool = False

    @classmethod
    def probe(cls, apply: Apply, tool_parser: str) -> Self:
        """Models of one architecture differ in this, so the template is asked how it writes one."""
        tools, offer, history = [{"type": "function", "function": _TOOL}], "", ""
        with suppress(Exception):  # a template may raise anything, and a model may have none
            offer, history = apply([_QUESTION], tools), apply([_QUESTION, *_ROUND], tools)
        knows_tools = "heron" in offer and "egret" in history
        if tool_parser != "auto":
            return cls(FORMATS[tool_parser], knows_tools)
        for known in FORMATS.values() if knows_tools else ():
            head = known.trigger + known.first + "heron" + known.after_name()
            if "".join(head.split()) in "".join(history.split()):
                return cls(known, True)
        return cls()

    def prompt(self, messages: Sequence[Json], tools: Sequence[Json], note: str) -> Json:
        """vLLM's fields. `note` joins the system message."""
        messages = [message | {"content": _text(message)} for message in messages]
        if self.knows_tools:
            return {"messages": _noted(list(map(_native, messages)), note)} | (
                {"tools": tools, "tool_choice": "none"} if tools else {}  # vLLM only shows them
            )
        return {"messages": _noted(list(self._in_words(messages)), self._offer(tools), note)}

    def _offer(self, tools: Sequence[Json]) -> str:
        if not tools:
            return ""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.format.write([("NAME", '{"ARGUMENT": VALUE}')])
        return f"You can call these tools:\n{listed}\n\nTo call one, answer like this:\n{example}"

    def _in_words(self, messages: Sequence[Json]) -> Iterator[Json]:
        results: list[str] = []  # they go in one user's message, as some templates take no two
        for message in messages:
            if message["role"] == "tool":
                results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
                continue
            if results and message["role"] == "user":
                message["content"] = "\n".join([*results, message["content"]])
            elif results:
                yield {"role": "user", "content": "\n".join(results)}
            results = []
            if calls := [call["function"] for call in message.pop("tool_calls", [])]:
                written = self.format.write((call["name"], call["arguments"]) for call in calls)
                message["content"] = "\n".join(filter(None, [message["content"], written]))
            yield message
        if results:
            yield {"role": "user", "content": "\n".join(results)}


def _text(message: Json) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _noted(messages: list[Json], *notes: str) -> list[Json]:
    if not any(notes):
        return messages
    first, *others = messages
    if first["role"] not in ("system", "developer"):
        first, others = {"role": "system", "content": ""}, messages
    return [first | {"content": "\n\n".join(filter(None, [first["content"], *notes]))}, *others]


def _native(message: Json) -> Json:
    if "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"])
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            {"id": _short(call["id"]), "type": "function", "function": _sound(call["function"])}
            for call in calls
        ]
    return message


def _short(call_id: str) -> str:
    """Mistral's templates take nine letters and digits, and others show no id."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _sound(function: Json) -> Json:
    """Templates need an object, and clients echo calls that were cut short."""
    with suppress(ValueError):
        if isinstance(from_json(function["arguments"], cache_strings=False), dict):
            return function
    return function | {"arguments": "{}"}
