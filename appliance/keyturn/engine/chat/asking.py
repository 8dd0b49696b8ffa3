"""From a chat request, as the gateway has checked it, to vLLM's, with a grammar if it needs one."""

import json
from typing import Literal

from keyturn.engine.chat.reading import Calling
from keyturn.engine.chat.template import Json, Template
from keyturn.engine.grammars.spec import ARGUMENT, Schema, Spec

ANYTHING = "/(?s:.*)/"
_OURS = ("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort")
_PLAIN = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def translate(chat: Json, template: Template) -> tuple[Json, Calling | None]:
    mode, functions = _choice(chat)
    answer, note = _answer(chat.get("response_format")) if mode != "required" else (None, "")
    if answer and not template.format.follows_text:
        template = Template()  # whose calls cannot be mistaken for a JSON answer
    tools = chat["tools"] if functions else []
    fields = {name: value for name, value in chat.items() if name not in _OURS}
    fields |= template.prompt(chat["messages"], tools, note)
    if answer or mode == "required" or chat.get("reasoning_effort") in ("none", "minimal"):
        fields["chat_template_kwargs"] = {"enable_thinking": False}  # the grammar leaves no room
    if not (functions or answer):
        return fields, None

    schemas, calling = [_arguments(*each) for each in functions.items()], None
    text = f"@s{len(schemas)}" if answer else "TEXT"
    lark = f"start: {text}"
    if functions:
        calling = Calling(template.format, template.format.follows_text and not answer)
        is_named = isinstance(choice := chat.get("tool_choice"), dict) and "function" in choice
        parallel = chat.get("parallel_tool_calls", True) and not is_named
        preface = "TEXT" if calling.follows_text and mode == "auto" else ""
        lark = f"""start: {f"{text} | " if mode == "auto" else ""}head calls
            head[lazy]: {preface} {json.dumps(template.format.trigger)}
            TEXT: {ANYTHING}
            {template.format.rules([each["name"] for each in functions.values()], parallel)}"""
    spec = Spec(lark, [*schemas, *([answer] if answer else [])])
    fields["vllm_xargs"] = chat.get("vllm_xargs", {}) | {ARGUMENT: spec.dumps()}
    # The grammar allows no special token but a call's markers, which the reader must see.
    return fields | {"skip_special_tokens": False, "spaces_between_special_tokens": False}, calling


def _choice(chat: Json) -> tuple[Literal["none", "auto", "required"], dict[int, Json]]:
    """The functions that may be called, by their places in `tools`."""
    functions = dict(enumerate(tool["function"] for tool in chat.get("tools", [])))
    choice = chat.get("tool_choice", "auto")
    if choice == "none" or not functions:
        return "none", {}
    if choice in ("auto", "required"):
        return choice, functions
    allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
    names = {tool["function"]["name"] for tool in allowed["tools"]}
    return allowed["mode"], {i: each for i, each in functions.items() if each["name"] in names}


def _arguments(place: int, function: Json) -> Schema:
    schema = function.get("parameters") or {"additionalProperties": False}
    if "properties" in schema and schema.keys() <= _PLAIN and not function.get("strict"):
        schema = schema | {"additionalProperties": False}  # which the function would not take
    least: Literal["all", "object"] = "all" if function.get("strict") else "object"
    return Schema(f"tools.{place}.function.parameters", schema | {"type": "object"}, least)


def _answer(response_format: Json | None) -> tuple[Schema | None, str]:
    """With what the model is told of it, since names and descriptions say what is wanted."""
    if not response_format or response_format["type"] == "text":
        return None, ""
    asked = response_format.get("json_schema", {})
    schema, param = asked.get("schema", {"type": "object"}), "response_format.json_schema.schema"
    note = f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    note = "\n".join(filter(None, [asked.get("description"), note])) if asked else ""
    return Schema(param, schema, "all" if asked.get("strict") else "known"), note
