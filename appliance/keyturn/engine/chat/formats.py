"""How models write tool calls. One row gives the prompt's example, the grammar and the reader."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    trigger: str  # after this, the answer is calls and no longer text
    first: str  # from there to the first function's name
    arguments_key: str
    between: str | None  # from one call's arguments to the next one's name, if there can be one
    last: str
    follows_text: bool = True  # or else the trigger counts only at the very beginning

    def after_name(self) -> str:
        return f'", "{self.arguments_key}": '

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        opening = self.trigger + self.first
        between = self.between or f"{self.last}\n{opening}"
        written = (name + self.after_name() + arguments for name, arguments in calls)
        return opening + between.join(written) + self.last

    def rules(self, names: Sequence[str], parallel: bool) -> str:
        """Lark for `calls`, which follow the trigger. Schema i is function i's."""
        each = (f"{json.dumps(name + self.after_name())} @s{i}" for i, name in enumerate(names))
        first = json.dumps(self.first) if self.first else ""
        more = f"({json.dumps(self.between)} call)*" if parallel and self.between else ""
        return f"calls: {first} call {more} {json.dumps(self.last)}\ncall: {' | '.join(each)}"


HERMES = CallFormat(
    "<tool_call>",
    '\n{"name": "',
    "arguments",
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)
FORMATS = {
    "hermes": HERMES,
    "llama3_json": CallFormat('{"name": "', "", "parameters", None, "}", follows_text=False),
    "mistral": CallFormat("[TOOL_CALLS]", '[{"name": "', "arguments", '}, {"name": "', "}]"),
}
# Some vocabularies have these as special tokens.
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
