"""What the engine answers on its Unix socket."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from keyturn.engine.answers import answer
from keyturn.engine.keyring import Keyring
from keyturn.engine.sharing.items import items_of, preamble
from keyturn.engine.ticket import Ticket
from keyturn.engine.working_key import WorkingKey
from keyturn.errors import ApiError, engine_unavailable, explain
from keyturn.protocol.visit import RECORD_HEADER, TENANT_HEADER, USER_HEADER, Visit
from keyturn_policies.sharing import PRIVATE, Member

Generate = Callable[[Any, Request], Awaitable[Response]]


def attach(app: FastAPI, generators: Mapping[str, tuple[type[BaseModel], Generate]]) -> None:
    """`app.state` must get a `keyring`, a `switch`, and the functions `render` and `is_healthy`."""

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

    async def generate(request: Request) -> Response:
        schema, handler = generators[request.url.path]
        asked, request_id = await request.json(), secrets.token_hex(16)
        key, member = admit(request)
        salts = [asked.pop(name, None) for name in ("cache_salt", "prompt_cache_key")]
        if salts != [None, None]:  # a partition within the caller's own, and nothing else
            member = PRIVATE

        async def run() -> Response:
            # Not for sponsors alone, since the time that it takes would show the coin.
            messages = asked.get("messages", []) if member.pool else []
            ticket = Ticket(
                key.handle, member, items_of(await preamble(messages, app.state.render))
            )
            fields = ticket.fields(request.headers[USER_HEADER], *salts)
            try:
                body = schema.model_validate(asked | fields | {"request_id": request_id})
            except ValidationError as error:
                raise ApiError(400, "invalid_request", explain(error)) from None
            return await handler(body, request)

        return await answer(request, request_id, key, run)

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, ApiError)
        return JSONResponse(error.body(), error.status)

    app.add_route("/release-key", release_key)
    app.add_route("/visit", visit, ["POST"])
    app.add_route("/standing/{tenant}", standing)
    app.add_route("/admission", admission)
    app.add_route("/pooling", pooling, ["GET", "POST"])
    for path in generators:
        app.add_route(path, generate, ["POST"])
    app.add_exception_handler(ApiError, refuse)
