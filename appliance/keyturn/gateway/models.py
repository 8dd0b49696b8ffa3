"""The routes that list a tenant's models, and take its adapters."""

import select
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import gevent
from flask import Flask, Response, request

from keyturn.errors import ApiError, model_not_found
from keyturn.gateway import web
from keyturn.gateway.desk import Desk
from keyturn.protocol.adapters import LENGTH_BYTES, MAX_JSON_BYTES, Listing
from keyturn.protocol.tokens import Token
from keyturn.runtime import CALL_SECONDS, UnixConnection, call

PIECE_BYTES = 1 << 16


def attach(app: Flask, desk: Desk) -> None:
    started, base = int(desk.clock()), desk.settings.model_name
    largest = (desk.settings.adapters.max_mib << 20) + LENGTH_BYTES + MAX_JSON_BYTES

    def ask(token: Token, route: str) -> bytes:
        return desk.as_tenant(token, lambda named: call(desk.runtime.engine, route, None, named))

    def listed() -> list[dict[str, Any]]:
        adapters = Listing.model_validate_json(ask(desk.authenticate(), "/adapters")).adapters
        entry = {"object": "model", "created": started, "owned_by": "keyturn"}
        return [{"id": name, **entry} for name in desk.settings.model_names] + [
            {"id": each.name, **entry, "created": each.created, "parent": base}
            for each in adapters
            if each.state == "served"
        ]

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"object": "list", "data": listed()}

    @app.get("/v1/models/<path:name>")
    def one_model(name: str) -> dict[str, Any]:
        for model in listed():
            if model["id"] == name:
                return model
        raise model_not_found(base)

    @app.get("/v1/adapters")
    def adapters() -> Response:
        return Response(ask(desk.authenticate_owner(), "/adapters"), mimetype=web.JSON)

    @app.get("/v1/adapters/terms")
    def adapter_terms() -> Response:
        return Response(ask(desk.authenticate_owner(), "/adapters/terms"), mimetype=web.JSON)

    @app.post("/v1/adapters")
    def upload() -> Response:
        token = desk.authenticate_owner()
        if not 0 < (size := request.content_length or 0) <= largest:
            message = f"An upload needs a Content-Length, of {largest:,} bytes at most."
            raise ApiError(413, "request_too_large", message)
        body = _pieces(size)
        try:
            ask(token, "/adapters/terms")  # first, since a body cannot be sent a second time
            desk.access.recheck(token)  # a suspended tenant may list and remove, but not add
            named = desk.access.authorize(token) | {"content-length": str(size)}
            with closing(UnixConnection(desk.runtime.engine, CALL_SECONDS)) as engine:
                stored = engine.fetch("/adapters", _until_answered(body, engine.sock), named)
            return Response(stored, mimetype=web.JSON)
        finally:
            with suppress(OSError, ApiError):
                for _ in body:  # a client that is still sending would not hear a refusal
                    pass


def _pieces(size: int) -> Iterator[bytes]:
    while size:
        if not (piece := request.stream.read(min(size, PIECE_BYTES))):
            raise ApiError(400, "invalid_request", "The upload was cut short.")
        size -= len(piece)
        yield piece
        gevent.sleep()  # a fast sender would never make this worker wait


def _until_answered(pieces: Iterator[bytes], engine: socket.socket) -> Iterator[bytes]:
    answer = select.poll()
    answer.register(engine, select.POLLIN)
    for piece in pieces:
        if answer.poll(0):
            return
        yield piece
