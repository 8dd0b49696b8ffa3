"""What the gateway does on the operator's order. Each command checks its own arguments."""

from collections.abc import Callable, Mapping
from typing import Any

from flask import Flask
from pydantic import JsonValue, ValidationError

from keyturn.errors import ApiError, explain
from keyturn.gateway import web
from keyturn.gateway.desk import Desk
from keyturn.protocol import limits
from keyturn.protocol.order import Pooling, SharingArguments, SignedOrder
from keyturn.runtime import call
from keyturn_attestation.claims import Document

Arguments = Mapping[str, JsonValue]
Command = Callable[[Desk, Arguments], Document]


def _sharing(desk: Desk, arguments: Arguments) -> Pooling:
    asked = SharingArguments.model_validate(arguments)
    change = None if asked.pooling is None else asked.model_dump_json().encode()
    return Pooling.model_validate_json(call(desk.runtime.engine, "/pooling", change))


COMMANDS: dict[str, Command] = {"sharing": _sharing}


def attach(app: Flask, desk: Desk, commands: Mapping[str, Command]) -> None:
    @app.post("/v1/operator")
    def obey() -> dict[str, Any]:
        order = web.document(SignedOrder, limits.ORDER).verify(desk.operator, desk.tls_certificate)
        if order.command not in commands:
            raise ApiError(400, "invalid_request", "This appliance has no such command.", "command")
        try:
            return commands[order.command](desk, order.arguments).model_dump()
        except ValidationError as error:
            raise ApiError(400, "invalid_request", explain(error), "arguments") from None
