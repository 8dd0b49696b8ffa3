"""Which bodies the gateway takes, and what of them it passes on."""

import json
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as SdkChat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as SdkCompletion

from keyturn.errors import ApiError
from keyturn.gateway import messages, tools
from keyturn.gateway.schemas import MAX_CHOICES, MAX_MESSAGES, Chat, Completion

HELLO = {"role": "user", "content": "Hello"}
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def passed_on(**fields):
    schema, least = (Completion, {}) if "prompt" in fields else (Chat, {"messages": [HELLO]})
    body = json.dumps({"model": "m"} | least | fields).encode()
    return json.loads(schema.parse(body).for_engine())


def refusal(**fields):
    with pytest.raises(ApiError) as error:
        passed_on(**fields)
    assert error.value.status == 400
    return error.value


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def answer(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


SCHEMA = "response_format.json_schema.schema"
BAD = [
    ("prompt.0", {"prompt": ""}),
    ("prompt", {"prompt": []}),
    ("prompt.0", {"prompt": [[]]}),
    ("prompt.1", {"prompt": ["tide", ""]}),
    ("prompt.0.0", {"prompt": [-1]}),
    ("n", {"n": 100, "prompt": ["a", "b"]}),
    ("n", {"n": 0}),
    ("best_of", {"prompt": "a", "best_of": 2}),
    ("suffix", {"prompt": "a", "suffix": "b"}),
    ("tools", {"prompt": "a", "tools": [tool()]}),
    ("temperature", {"temperature": float("nan")}),
    ("stream", {"stream": "yes"}),
    ("stop.0", {"stop": ""}),
    ("store", {"store": True}),
    ("modalities.0", {"modalities": ["audio"]}),
    ("prompt_cache_key", {"prompt_cache_key": 7}),
    ("stream_options.continuous_usage_stats", {"stream_options": {"continuous_usage_stats": True}}),
    ("messages", {"messages": []}),
    ("messages.0.content", {"messages": [{"role": "user"}]}),
    ("messages.0.role", {"messages": [HELLO | {"role": "function"}]}),
    ("messages.0.tool_call_id", {"messages": [HELLO | {"role": "tool"}]}),
    ("messages.0.tool_calls", {"messages": [HELLO | {"tool_calls": [CALL]}]}),
    ("messages.0.content.1.type", {"messages": [HELLO | {"content": [TEXT, {"type": "file"}]}]}),
    ("tools", {"tools": [tool(), tool()]}),
    ("tools.0.type", {"tools": [tool() | {"type": "custom"}]}),
    ("tools.0.function.name", {"tools": [tool('a"')]}),
    ("tools.0.function.parameters", {"tools": [tool(parameters={"type": "array"})]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": [tool()], "tool_choice": tool("g")}),
    ("tool_choice.function", {"tools": [tool()], "tool_choice": {"type": "function"}}),
    ("response_format.json_schema", {"response_format": {"type": "json_schema"}}),
    (SCHEMA, answer({"type": "walrus"})),
    (SCHEMA, answer({"properties": {"a": {"anyOf": [{"type": ["null", {}]}]}}})),
    (SCHEMA, answer({"$ref": "other.json"})),
]


@pytest.mark.parametrize(("param", "fields"), BAD)
def test_a_bad_value_is_named(param, fields):
    assert refusal(**fields).param == param


def calling(count):
    return {"messages": [{"role": "assistant", "tool_calls": [CALL] * count}]}


LIMITS = [
    (MAX_CHOICES, lambda count: {"n": count}),
    (MAX_CHOICES, lambda count: {"prompt": ["a"] * count}),
    (MAX_MESSAGES, lambda count: {"messages": [HELLO] * count}),
    (messages.MAX_PARTS, lambda count: {"messages": [HELLO | {"content": [TEXT] * count}]}),
    (messages.MAX_CALLS, calling),
    (tools.MAX_TOOLS, lambda count: {"tools": [tool(f"f{i}") for i in range(count)]}),
    (tools.MAX_DEPTH, lambda count: answer(nested(count))),
    (tools.MAX_BYTES >> 10, lambda kib: {"tools": [tool(description="a" * (kib * 1024 - 99))]}),
    (4, lambda count: {"stop": ["a"] * count}),
    (1000, lambda count: {"stop": "a" * count}),
    (300, lambda count: {"logit_bias": dict.fromkeys(range(count), 1)}),
    (20, lambda count: {"logprobs": True, "top_logprobs": count}),
    (1024, lambda count: {"cache_salt": "a" * count}),
    (1024, lambda count: {"prompt_cache_key": "a" * count}),
]


@pytest.mark.parametrize(("limit", "fields"), LIMITS)
def test_a_limit_is_exact(limit, fields):
    assert passed_on(**fields(limit)).keys() >= fields(limit).keys()
    assert refusal(**fields(limit + 1)).param.split(".")[0] in fields(limit)


def test_routine_fields_are_taken_and_kept_from_the_engine():
    routine = {"user": "ann", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}
    unused = {"tools": None, "functions": [], "audio": None, "modalities": ["text"]}
    assert passed_on(**routine, **unused) == {"model": "m", "messages": [HELLO]}


def test_a_schema_passes_as_it_is_with_its_nulls():
    schema = {"properties": {"type": {"const": None, "default": []}}, "required": []}
    assert passed_on(**answer(schema))["response_format"] == answer(schema)["response_format"]


@pytest.mark.parametrize(
    ("ours", "sdks", "refused"),
    [
        (
            Chat,
            SdkChat,
            {"audio", "function_call", "functions", "moderation", "web_search_options"},
        ),
        (Completion, SdkCompletion, set()),
    ],
)
def test_each_field_of_the_sdk_is_taken_or_knowingly_refused(ours, sdks, refused):
    assert typing.get_type_hints(sdks).keys() - ours.model_fields.keys() == refused


def test_an_old_field_names_its_successor():
    assert "Use `tools`" in str(refusal(functions=[{"name": "f"}]))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "function", "1"]), inner)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("schema", [Chat, Completion])
@given(data=st.data())
def test_any_body_is_refused_or_passes_on_listed_fields(schema, data):
    good = {"prompt": "x"} if schema is Completion else {"messages": [HELLO]}
    names = st.sampled_from([*schema.model_fields, "vllm_xargs"])
    body = {"model": "m", **good, **data.draw(st.dictionaries(names, json_values, max_size=2))}
    try:
        passed = schema.parse(json.dumps(body).encode()).for_engine()
    except ApiError as error:
        assert error.status == 400 and error.param.split(".")[0] in body
    else:
        assert json.loads(passed).keys() <= schema.model_fields.keys()
