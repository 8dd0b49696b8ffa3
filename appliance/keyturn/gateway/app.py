"""The routes. Only those named here exist."""

import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar

from flask import Flask, Response, jsonify, request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from keyturn.errors import ApiError, explain
from keyturn.gateway.access import Access
from keyturn.gateway.batching import Batcher
from keyturn.gateway.orders import obey
from keyturn.gateway.reception import Reception
from keyturn.gateway.relay import Relay
from keyturn.gateway.schemas import Chat, Completion, Generation
from keyturn.gateway.state import State
from keyturn.protocol import limits
from keyturn.protocol.invite import operator_key
from keyturn.protocol.order import SignedOrder
from keyturn.protocol.tokens import Token
from keyturn.protocol.visit import Standing, Visit
from keyturn.runtime import Runtime, call
from keyturn_attestation.evidence import Challenge, Evidence

JSON = "application/json"

Result = TypeVar("Result")
Body = TypeVar("Body", bound=BaseModel)

log = logging.getLogger("keyturn")


def create_app(
    runtime: Runtime, tls_certificate: bytes, state: State, clock: Callable[[], float] = time.time
) -> Flask:
    def standing(route: str, body: bytes | None = None) -> Standing:
        return Standing.model_validate_json(call(runtime.engine, route, body))

    def collect(root: bytes) -> Evidence:
        reply = call(runtime.attester, f"/evidence/{root.hex()}", tls_certificate)
        return Evidence.model_validate_json(reply)

    settings, batcher = runtime.settings(), Batcher(collect)
    operator, published = operator_key(settings.operator), runtime.catalogue_file.read_bytes()
    model = {
        "id": settings.model_name,
        "object": "model",
        "created": int(clock()),
        "owned_by": "keyturn",
    }
    access = Access(state, lambda tenant: standing(f"/standing/{tenant}"), clock)
    reception = Reception(
        state=state,
        access=access,
        tell_engine=lambda visit: standing("/visit", visit.model_dump_json().encode()),
        operator=operator,
        tls_certificate=tls_certificate,
        clock=clock,
    )
    app = Flask(__name__, static_folder=None)
    app.url_map.merge_slashes = False
    app.config["PROVIDE_AUTOMATIC_OPTIONS"] = False
    app.register_error_handler(Exception, _error_response)

    def authenticate() -> Token:
        token = access.authenticate(request.headers.get("authorization", ""))
        access.authorize(token)
        return token

    def as_tenant(token: Token, ask_engine: Callable[[dict[str, str]], Result]) -> Result:
        """Asks again if the record has changed, as when a rotation ends the request."""
        while True:
            try:
                return ask_engine(access.authorize(token))
            except ApiError as error:
                if error.code != "stale_record":
                    raise
                access.refresh(token.iss)

    def require_model(name: str) -> None:
        if name != settings.model_name:
            message = f"No such model. This appliance serves `{settings.model_name}`."
            raise ApiError(404, "model_not_found", message, "model")

    def admit() -> None:
        as_tenant(authenticate(), lambda named: call(runtime.engine, "/admission", None, named))

    def generate(schema: type[Generation]) -> Response:
        token = authenticate()
        generation = schema.parse(_body(limits.GENERATION))
        require_model(generation.model)
        body, client = generation.for_engine(), request.environ["gunicorn.socket"]
        recheck = partial(access.check_not_revoked, token)

        def relay(named: dict[str, str]) -> Response:
            with ExitStack() as cleanup:
                engine = cleanup.enter_context(closing(Relay(runtime.engine, client)))
                if not generation.stream:
                    reply = engine.whole(schema.route, body, named)
                    recheck()
                    return Response(reply, mimetype=JSON)
                events = engine.stream(schema.route, body, named, recheck)
                response = Response(events, mimetype="text/event-stream")
                response.call_on_close(cleanup.pop_all().close)
                return response

        return as_tenant(token, relay)

    @app.get("/healthz")
    def health() -> dict[str, str]:
        call(runtime.attester, "/statement", tls_certificate)
        return {"status": "ok"}

    @app.post("/v1/evidence")
    def evidence() -> Response:
        challenge = _document(Challenge, limits.CHALLENGE).challenge
        return Response(batcher.answer(challenge).model_dump_json(), mimetype=JSON)

    @app.post("/v1/tenant")
    def visit() -> dict[str, Any]:
        return reception.receive(_document(Visit, limits.VISIT)).model_dump()

    @app.post("/v1/operator")
    def order() -> dict[str, Any]:
        verified = _document(SignedOrder, limits.ORDER).verify(operator, tls_certificate)
        return obey(runtime, verified).model_dump()

    @app.get("/v1/catalogue")
    def catalogue() -> Response:
        authenticate()
        return Response(published, mimetype=JSON)

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        admit()
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/<path:name>")
    def one_model(name: str) -> dict[str, Any]:
        admit()
        require_model(name)
        return model

    @app.post(Chat.route)
    def chat() -> Response:
        return generate(Chat)

    @app.post(Completion.route)
    def completion() -> Response:
        return generate(Completion)

    return app


def _body(limit: limits.Limit) -> bytes:
    request.max_content_length = limit.size + 1  # a chunked body is cut here, not refused
    try:
        if limit.allows(body := request.get_data()):
            return body
    except RequestEntityTooLarge:
        pass
    raise limit.refusal()


def _document(schema: type[Body], limit: limits.Limit) -> Body:
    try:
        return schema.model_validate_json(_body(limit))
    except ValidationError as error:
        raise ApiError(400, "invalid_request", explain(error)) from None


def _error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.code in (404, 405):
        error = ApiError(404, "unknown_route", "This appliance serves no such route.")
    elif isinstance(error, HTTPException):
        error = ApiError(400, "invalid_request", "The request cannot be read.")
    elif isinstance(error, sqlite3.Error):
        log.error("the state failed: %s", getattr(error, "sqlite_errorname", "damaged"))
        error = ApiError(503, "state_unavailable", "The appliance cannot use its disk. Try again.")
    elif not isinstance(error, ApiError):
        log.error("a request failed", exc_info=error)
        error = ApiError(500, "internal_error", "The gateway failed. Its log says where.")
    response = jsonify(error.body())
    response.status_code = error.status
    return response
