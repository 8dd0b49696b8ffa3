"""Telling text from tool calls, piece by piece. The grammar has seen to it that calls are sound."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

from keyturn.engine.chat.formats import CallFormat

_STRUCTURE = re.compile(r'["\\{}]')


@dataclass(frozen=True)
class Calling:
    """How an answer may call tools."""

    format: CallFormat
    follows_text: bool


class CallReader:
    """One choice. Its time is linear in the answer's length, however that is cut into pieces."""

    def __init__(self, calling: Calling) -> None:
        self._calling, self._state = calling, "text"
        self._name = re.compile(r'([^"]+)' + re.escape(calling.format.after_name()))
        self._held = ""  # what may be the beginning of the trigger, or of a call's head
        self._count = self._depth = 0
        self._in_string = self._escaped = False

    def read(self, piece: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The text, and OpenAI's deltas of calls: at most one for each."""
        text, calls = "", list[dict[str, Any]]()
        if self._state == "text only":
            return piece, calls
        if self._state == "text":
            text, piece = self._text(piece, is_last)
        while piece:
            call: dict[str, Any] = {"function": {}}
            if self._state == "head":
                if not (head := self._name.search(held := self._held + piece)):
                    self._held = held
                    break
                piece, self._held, self._state = held[head.end() :], "", "arguments"
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                call["function"] = {"name": head[1]}
                self._count += 1
            end = self._end_of_arguments(piece)
            call["function"]["arguments"], piece = piece[:end], piece[end:]
            calls.append({"index": self._count - 1} | call)
        return text, calls

    def finish_reason(self, vllms: str | None) -> str | None:
        """A stop sequence or the length may have cut a call short."""
        return "tool_calls" if vllms == "stop" and self._count and self._state == "head" else vllms

    def _text(self, piece: str, is_last: bool) -> tuple[str, str]:
        trigger, anywhere = self._calling.format.trigger, self._calling.follows_text
        seen, self._held = self._held + piece, ""
        text, found, rest = seen.partition(trigger)
        if found and (anywhere or not text):
            self._state = "head"
            return text, rest
        starts = range(max(len(seen) - len(trigger), 0), len(seen)) if anywhere else [0]
        start = next((at for at in starts if trigger.startswith(seen[at:])), None)
        if start is None or is_last:
            self._state = "text" if anywhere else "text only"
            return seen, ""
        self._held = seen[start:]
        return seen[:start], ""

    def _end_of_arguments(self, piece: str) -> int:
        if not piece:
            return 0
        escaped_at = 0 if self._escaped else -1
        for mark in _STRUCTURE.finditer(piece):
            if mark.start() == escaped_at:
                continue
            if mark[0] == "\\":
                escaped_at = mark.end()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self._state, self._escaped = "head", False
                    return mark.end()
        self._escaped = escaped_at == len(piece)
        return len(piece)
