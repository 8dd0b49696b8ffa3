"""What the engine answers on its Unix socket."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from keyturn.engine.answers import answer
from keyturn.engine.keyring import Keyring
from keyturn.engine.working_key import WorkingKey
from keyturn.errors import ApiError, engine_unavailable, explain
from keyturn.protocol.visit import RECORD_HEADER, TENANT_HEADER, USER_HEADER, Visit

Generate = Callable[[Any, Request], Awaitable[Response]]


def attach(app: FastAPI, generators: Mapping[str, tuple[type[BaseModel], Generate]]) -> None:
    """`app.state` must get a `keyring` and an `is_healthy` function before the first request."""

    def keyring() -> Keyring:
        if not app.state.is_healthy():
            raise engine_unavailable()
        ring: Keyring = app.state.keyring
        return ring

    def admit(request: Request) -> tuple[WorkingKey, dict[str, object]]:
        named = request.headers
        return keyring().admit(named[TENANT_HEADER], named[USER_HEADER], named[RECORD_HEADER])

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

    async def generate(request: Request) -> Response:
        schema, handler = generators[request.url.path]
        asked, request_id = await request.json(), secrets.token_hex(16)
        key, fields = admit(request)
        try:
            body = schema.model_validate(asked | fields | {"request_id": request_id})
        except ValidationError as error:
            raise ApiError(400, "invalid_request", explain(error)) from None
        return await answer(request, request_id, key, lambda: handler(body, request))

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, ApiError)
        return JSONResponse(error.body(), error.status)

    app.add_route("/release-key", release_key)
    app.add_route("/visit", visit, ["POST"])
    app.add_route("/standing/{tenant}", standing)
    app.add_route("/admission", admission)
    for path in generators:
        app.add_route(path, generate, ["POST"])
    app.add_exception_handler(ApiError, refuse)
