"""OpenAI's API over the real engine. The model is random, so only a grammar gives it manners."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from unittest import mock

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field

from keyturn.errors import ApiError
from keyturn.gateway.schemas import Chat
from tests.support.schemas import ENDLESS, HOSTILE

pytestmark = pytest.mark.engine

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {str(byte): 100 for byte in b"abcdefgh"}


class Tide(BaseModel):
    at: Literal["é", 'a"}']
    m: int = Field(ge=3, le=9)


class Wind(BaseModel):
    up: bool


TOOLS = [openai.pydantic_function_tool(Tide), openai.pydantic_function_tool(Wind)]


def named(name):
    return {"type": "function", "function": {"name": name}}


def following(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}


@pytest.fixture(scope="module")
def client(served):
    return served.openai(served.onboard("api-user"))


@pytest.fixture(scope="module")
def neighbour(served):
    return served.onboard("api-neighbour")


@pytest.fixture
def chat(client):
    def create(messages=HELLO, **fields):
        return client.chat.completions.create(model="tiny", messages=messages, **fields)

    return create


def test_a_call_is_parsed_and_can_be_echoed_as_it_came(client, chat):
    answer = client.chat.completions.parse(
        model="tiny", messages=HELLO, tools=TOOLS, tool_choice=named("Tide")
    )
    (choice,) = answer.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Tide)

    def prompt_tokens(echoed, result):
        messages = [*HELLO, echoed, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return chat(messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens

    dumped = choice.message.model_dump(warnings=False)
    assert prompt_tokens(choice.message, "low") + 1 == prompt_tokens(dumped, "high")


def test_parallel_calls_stream_and_can_be_forbidden(client):
    def calls(**fields):
        with client.chat.completions.stream(
            model="tiny",
            messages=HELLO,
            tools=TOOLS,
            tool_choice={
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [named("Wind")]},
            },
            logit_bias={str(ord("\n")): 100},
            max_tokens=130,
            **fields,
        ) as stream:
            for _ in stream:
                (choice,) = stream.current_completion_snapshot.choices
                if len(choice.message.tool_calls or []) == 2:
                    break
        assert not choice.message.content
        assert Wind.model_validate_json(choice.message.tool_calls[0].function.arguments)
        return len({call.id for call in choice.message.tool_calls}), choice.finish_reason

    assert calls() == (2, None)
    assert calls(parallel_tool_calls=False) == (1, "tool_calls")


def test_the_model_may_choose_between_a_call_and_an_answer(chat):
    def message(first, **fields):
        bias = {str(ord(first)): 100}
        return chat(tools=TOOLS[1:], logit_bias=bias, **fields).choices[0].message

    either = {"response_format": following({"enum": [[]]}), "parallel_tool_calls": False}
    assert message("<", **either).tool_calls[0].function.name == "Wind"
    assert message("[", **either).content == "[]"
    assert message("<", max_tokens=3).content == "<<<"


def test_tools_reach_a_template_that_ignores_them(chat):
    def prompt_tokens(**fields):
        return chat(max_tokens=1, **fields).usage.prompt_tokens

    plain = prompt_tokens()
    assert prompt_tokens(tools=TOOLS) > plain + len(json.dumps(TOOLS[0]["function"]))
    assert prompt_tokens(tools=TOOLS, tool_choice="none") == plain


def test_every_choice_follows_the_schema(client):
    answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Tide, n=6)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Tide] * 6


def test_a_json_object(chat):
    asked = {"logit_bias": {str(ord("}")): 100}, "max_tokens": 4}
    assert chat(response_format={"type": "json_object"}, **asked).choices[0].message.content == "{}"
    assert chat(response_format={"type": "text"}, **asked).choices[0].message.content == "}}}}"


def test_schemas_that_compilers_choke_on_leave_the_engine_serving(served, chat, neighbour):
    huge = {"type": "integer", "minimum": 3, "maximum": 88000000000000}
    assert 3 <= int(chat(response_format=following(huge)).choices[0].message.content) <= 88e12
    for schema in ({"type": "walrus"}, HOSTILE["no value"], HOSTILE["a look-ahead"]):
        for fields in ({}, {"stream": True}, {"n": 3}):
            with pytest.raises(openai.BadRequestError) as refusal:
                chat(response_format=following(schema), **fields)
            assert refusal.value.param == "response_format.json_schema.schema"
    assert served.outcome(neighbour) == "ok" and len(served.pids("engine")) == 1


def test_a_dead_end_is_an_error_and_never_a_finish(served, chat, neighbour):
    asked = {"response_format": following(HOSTILE["a dead end"]), "max_tokens": 40}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(**asked)
    with pytest.raises(openai.APIError, match="cannot be enforced"):
        for chunk in chat(stream=True, **asked):
            assert chunk.choices[0].finish_reason is None
    assert served.outcome(neighbour) == "ok"


def test_a_tenants_endless_compiles_hold_up_no_other(served, client, neighbour):
    slow = client.chat.completions.with_streaming_response
    with ThreadPoolExecutor() as pool:
        asked = {"messages": HELLO, "response_format": following(ENDLESS), "n": 8, "timeout": 4}
        hostile = pool.submit(lambda: slow.create(model="tiny", **asked).__enter__())
        answer = served.post(neighbour, Chat.route, response_format=following({"const": 7}))
        assert answer.json()["choices"][0]["message"]["content"] == "7"
        assert isinstance(hostile.exception(), openai.APITimeoutError | openai.BadRequestError)


def test_the_developer_role_reaches_the_template_as_system(chat):
    def seen(role, content="Be brief."):
        messages = [{"role": role, "content": content}, *HELLO]
        return chat(messages, max_completion_tokens=1).usage.prompt_tokens

    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    assert seen("developer") == seen("developer", parts) == seen("system") != seen("user")


def test_seeds_stops_and_log_probabilities(chat):
    def texts(**fields):
        answer = chat(logit_bias=LETTERS, max_tokens=8, n=2, **fields)
        return [choice.message.content for choice in answer.choices]

    one, other = texts(seed=-1)
    assert texts(seed=-1) == [one, other] != texts(seed=2) and one != other
    assert texts(seed=-1, stop=one[3:5])[0] == one[: one.index(one[3:5])]
    assert len(set(texts(top_p=0))) == 1
    (token,) = chat(max_tokens=1, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert len(token.top_logprobs) == 3 and token.logprob <= token.top_logprobs[0].logprob < 0


def extras(value):
    """The fields that OpenAI's own types lack."""
    if isinstance(value, list):
        return {name for each in value for name in extras(each)}
    if not isinstance(value, BaseModel):
        return set()
    return set(value.model_extra) | extras(list(vars(value).values()))


def test_answers_have_openais_fields_and_no_others(served, neighbour):
    def ask(*route, **fields):
        return served.post(neighbour, *route, max_tokens=2, **fields).text

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    events = ask(Chat.route, logprobs=True, **streamed).split("\n\n")[:-2]
    answers = [
        ChatCompletion.model_validate_json(ask(Chat.route, logprobs=True)),
        Completion.model_validate_json(ask(logprobs=1)),
        *(ChatCompletionChunk.model_validate_json(event[6:]) for event in events),
    ]
    assert not extras(answers) and answers[-1].usage.completion_tokens == 2
    assert {answer.system_fingerprint for answer in answers} == {None}


@pytest.mark.parametrize("prompt", ["", [], [[]], ["tide", ""]])
def test_a_prompt_of_no_tokens_is_named(served, client, neighbour, prompt):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt=prompt)
    assert refusal.value.param.startswith("prompt") and served.outcome(neighbour) == "ok"


def test_too_long_a_prompt_has_openais_code(chat):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat([{"role": "user", "content": "x" * 5000}])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_healthy", [False, True])
def test_the_exception_that_ended_the_engine_is_not_quoted(stream, is_healthy):
    """The healthy engine is the control: its ValueError is about the request itself."""
    from vllm.entrypoints.serve import create_error_response

    from keyturn.engine.chat import serving

    async def events():
        yield f"data: {create_error_response(ValueError('heron')).model_dump_json()}\n\n"

    async def handler(*_):
        if stream:
            return events()
        raise ValueError("heron")

    async def ask():
        request = mock.Mock()
        request.app.state.is_healthy.return_value = is_healthy
        request.app.state.openai_serving_completion.create_completion = handler
        response = await serving.complete(serving.Asked(model="tiny", prompt="a"), request)
        await anext(response.body_iterator)

    with pytest.raises(ApiError) as error:
        asyncio.run(ask())
    assert ("heron" in str(error.value)) == (error.value.status == 400) == is_healthy
