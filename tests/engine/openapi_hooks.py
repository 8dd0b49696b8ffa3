"""For schemathesis: so that its requests reach the model, and are soon done."""

import schemathesis

SIZES = {"max_tokens": 1 << 24, "max_completion_tokens": 1 << 24, "n": 128}

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


@schemathesis.hook
def before_load_schema(context, document):
    for name in ("Chat", "Completion"):
        document["components"]["schemas"][name]["properties"]["model"] = {"const": "tiny"}


@schemathesis.hook
def before_call(context, case, kwargs):
    if "completions" not in case.path or not isinstance(body := case.body, dict):
        return
    if body.get("max_tokens") is None:
        body["max_tokens"] = 2
    for name, limit in SIZES.items():
        if type(body.get(name)) is int and 2 < body[name] <= limit:  # a bad value stays bad
            body[name] = 2
    if case.meta.generation.mode.is_positive and "messages" in body:
        keep_the_rules_between_fields(body)


def keep_the_rules_between_fields(chat):
    for message in chat["messages"]:
        message["content"] = message.get("content") or ""
        message["tool_call_id"] = "1" if message["role"] == "tool" else None
        if message["role"] != "assistant":
            message.pop("tool_calls", None)
    if chat.get("tool_choice") not in (None, "none"):
        chat["tool_choice"] = "required" if chat.get("tools") else "auto"
    if (asked := chat.get("response_format")) and asked.get("json_schema") is not None:
        asked["type"] = "json_schema"
    if chat.get("stream_options") is not None:
        chat["stream"] = True
    if chat.get("top_logprobs") is not None:
        chat["logprobs"] = True
