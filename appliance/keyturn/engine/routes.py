"""What the engine answers on its Unix socket."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from keyturn.engine.answers import Answer, read_question
from keyturn.engine.keyring import Keyring
from keyturn.engine.sharing.items import items_of, preamble
from keyturn.engine.ticket import Ticket
from keyturn.engine.working_key import WorkingKey
from keyturn.errors import ApiError, engine_unavailable, explain
from keyturn.protocol.visit import PLAN_HEADER, RECORD_HEADER, TENANT_HEADER, USER_HEADER, Visit
from keyturn_policies.plans import Plan
from keyturn_policies.sharing import PRIVATE, Member

Generate = Callable[[Any, Request], Awaitable[Response]]

_plan = lru_cache(256)(Plan.model_validate_json)


def attach(app: FastAPI, generators: Mapping[str, tuple[type[BaseModel], Generate]]) -> None:
    """`app.state` needs a `keyring`, `switch` and `adapters`, and `render` and `is_healthy`."""

    def keyring() -> Keyring:
        if not app.state.is_healthy():
            raise engine_unavailable()
        ring: Keyring = app.state.keyring
        return ring

    def admit(request: Request) -> tuple[WorkingKey, Member]:
        return keyring().admit(request.headers[TENANT_HEADER], request.headers[RECORD_HEADER])

    async def release_key(request: Request) -> Response:
        return Response(keyring().release_key.public)

    async def visit(request: Request) -> Response:
        standing = await keyring().receive(Visit.model_validate_json(await request.body()))
        return Response(standing.model_dump_json())

    async def standing(request: Request) -> Response:
        return Response(keyring().standing(request.path_params["tenant"]).model_dump_json())

    async def admission(request: Request) -> Response:
        admit(request)
        return Response()

    async def pooling(request: Request) -> Response:
        keyring()
        if request.method == "POST":
            await app.state.switch.turn((await request.json())["pooling"])
        return JSONResponse({"pooling": app.state.switch.pooling})

    async def generate(request: Request) -> Any:
        schema, handler = generators[request.url.path]
        asked, request_id = await read_question(request), secrets.token_hex(16)
        key, member = admit(request)
        tenant, plan = request.headers[TENANT_HEADER], _plan(request.headers[PLAN_HEADER])
        salts = [asked.pop(name, None) for name in ("cache_salt", "prompt_cache_key")]

        async def run(adapter: str | None) -> Response:
            # A salt is a partition within the caller's own, and an adapter changes every block.
            shares = member if salts == [None, None] and adapter is None else PRIVATE
            # Not for sponsors alone, since the time that it takes would show the coin.
            eligible = items_of(await preamble(asked, app.state.render)) if shares.pool else []
            ticket = Ticket(key.handle, shares, eligible, plan.weight, plan.parked_mib, tenant)
            fields = ticket.fields(request.headers[USER_HEADER], *salts, adapter)
            try:
                body = schema.model_validate(asked | fields | {"request_id": request_id})
            except ValidationError as error:
                raise ApiError(400, "invalid_request", explain(error)) from None
            return await handler(body, request)

        @asynccontextmanager
        async def on_its_model() -> AsyncIterator[Response]:
            """Within the answer, so that a wait for an adapter ends with its client or key."""
            async with app.state.adapters.using(tenant, asked["model"], plan.adapters) as adapter:
                yield await run(adapter)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            echo_only = asked.get("echo", False) and asked.get("max_tokens") == 0
            await Answer(request, send, echo_only).give(request_id, key, on_its_model)

        return respond

    async def evict(request: Request) -> Response:
        await keyring().evict(request.path_params["tenant"])
        return Response()

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, ApiError)
        return JSONResponse(error.body(), error.status)

    app.add_route("/release-key", release_key)
    app.add_route("/visit", visit, ["POST"])
    app.add_route("/standing/{tenant}", standing)
    app.add_route("/evict/{tenant}", evict, ["POST"])
    app.add_route("/admission", admission)
    app.add_route("/pooling", pooling, ["GET", "POST"])
    for path in generators:
        app.add_route(path, generate, ["POST"])
    app.add_exception_handler(ApiError, refuse)
