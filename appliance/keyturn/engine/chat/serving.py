"""The two generating routes, over vLLM's handlers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.datastructures import State
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from keyturn.engine.chat.asking import translate
from keyturn.engine.chat.replies import Reply
from keyturn.engine.chat.template import Json, Template
from keyturn.engine.grammars.spec import REFUSAL
from keyturn.engine.sharing.items import Chat
from keyturn.errors import ApiError, engine_unavailable, explain
from keyturn.runtime import passed_on

_PARAM = re.compile(re.escape(REFUSAL) + r"((?:tools|response_format)\.\S+):")


class Asked(BaseModel):
    """The gateway has checked it, and vLLM will check its translation."""

    model_config = ConfigDict(extra="allow")


def start(state: State, tokenizer: Any, tool_parser: str) -> None:
    def apply(messages: list[Json], tools: list[Json] | None) -> str:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))

    state.template = Template.probe(apply, tool_parser)
    state.render = partial(_render, state)


async def chat(asked: Asked, request: Request) -> Response:
    state = request.app.state
    fields, calling = translate(dict(asked), state.template)
    handler = state.openai_serving_chat.create_chat_completion
    reply = Reply(fields.pop("model"), calling)
    return await _respond(handler, ChatCompletionRequest, fields, request, reply)


async def complete(asked: Asked, request: Request) -> Response:
    fields, handler = dict(asked), request.app.state.openai_serving_completion.create_completion
    reply = Reply(fields.pop("model"), None)
    return await _respond(handler, CompletionRequest, fields, request, reply)


async def _render(state: State, asked: Chat) -> Sequence[int]:
    # Whatever is wrong with a request's messages, its own rendering will say.
    with suppress(Exception):
        fields, _ = translate(dict(asked), state.template)
        request = ChatCompletionRequest(**fields, max_completion_tokens=1)
        _, (prompt,) = await state.openai_serving_chat.render_chat_request(request)
        return list(prompt["prompt_token_ids"])
    return []


async def _respond(
    handler: Any, schema: type[BaseModel], fields: Json, request: Request, reply: Reply
) -> Response:
    failure = partial(_failure, request.app.state)
    try:
        result = await handler(schema.model_validate(fields), request)
    except ValidationError as error:
        raise ApiError(400, "invalid_request", explain(error)) from None
    except ApiError:
        raise
    except Exception as error:
        if (result := create_error_response(error)).error.code >= 500:
            raise  # to be logged
    if isinstance(result, ErrorResponse):
        raise failure(result.error.model_dump())
    if isinstance(result, BaseModel):
        return Response(reply.shaped(result.model_dump()), media_type="application/json")
    return StreamingResponse(reply.events(result, failure), media_type="text/event-stream")


def _failure(state: State, error: Json) -> ApiError:
    message = error["message"]
    # When vLLM fails, every request gets the one exception, and a ValueError passes for a 400.
    if not state.is_healthy():
        return engine_unavailable()
    if error["code"] == 400 and message.startswith(REFUSAL):
        named = _PARAM.match(message)
        return ApiError(400, "invalid_schema", message, named and named[1])
    if error["code"] == 400 and "maximum context length" in message:
        return ApiError(400, "context_length_exceeded", message, error["param"])
    return passed_on(error, 503)


GENERATORS = {"/v1/chat/completions": (Asked, chat), "/v1/completions": (Asked, complete)}
