"""Reading a request's body within its limit, and answering a failure in OpenAI's shape."""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Response, jsonify, request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from keyturn.errors import ApiError, KeyturnError, explain
from keyturn.gateway.unserved import unknown_route
from keyturn.protocol.limits import Limit

JSON = "application/json"


log = logging.getLogger("keyturn")


def body(limit: Limit) -> bytes:
    request.max_content_length = limit.size + 1  # a chunked body is cut here, not refused
    try:
        if limit.allows(data := request.get_data()):
            return data
    except RequestEntityTooLarge:
        pass
    raise limit.refusal()


def document[Body: BaseModel](schema: type[Body], limit: Limit) -> Body:
    try:
        return schema.model_validate_json(body(limit))
    except ValidationError as error:
        raise ApiError(400, "invalid_request", explain(error)) from None


def error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.code in (404, 405):
        error = unknown_route(request.path)
    elif isinstance(error, HTTPException):
        error = ApiError(400, "invalid_request", "The request cannot be read.")
    elif isinstance(error, sqlite3.Error):
        log.error("the state failed: %s", getattr(error, "sqlite_errorname", "damaged"))
        error = _state_unavailable()
    elif not isinstance(error, ApiError):
        log.error("a request failed", exc_info=error)
        error = ApiError(500, "internal_error", "The gateway failed. Its log says where.")
    response = jsonify(error.body())
    response.status_code = error.status
    response.headers.update(error.headers)
    return response


def once_state_opens(opened: Callable[[], WSGIApplication]) -> WSGIApplication:
    """Refuses every request for as long as `opened` fails."""

    def answer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            app = opened()
        except KeyturnError:
            app = Response(json.dumps(_state_unavailable().body()), 503, mimetype=JSON)
        return app(environ, start_response)

    return answer


def _state_unavailable() -> ApiError:
    return ApiError(503, "state_unavailable", "The appliance cannot use its disk. Try again.")
