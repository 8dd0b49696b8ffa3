"""What the gateway does on the operator's order. Each command checks its own arguments."""

from collections.abc import Callable, Mapping

from pydantic import JsonValue, ValidationError

from keyturn.errors import ApiError, explain
from keyturn.protocol.order import Order, Pooling, SharingArguments
from keyturn.runtime import Runtime, call
from keyturn_attestation.claims import Document

Arguments = Mapping[str, JsonValue]


def _sharing(runtime: Runtime, arguments: Arguments) -> Pooling:
    asked = SharingArguments.model_validate(arguments)
    change = None if asked.pooling is None else asked.model_dump_json().encode()
    return Pooling.model_validate_json(call(runtime.engine, "/pooling", change))


COMMANDS: dict[str, Callable[[Runtime, Arguments], Document]] = {"sharing": _sharing}


def obey(runtime: Runtime, order: Order) -> Document:
    if order.command not in COMMANDS:
        raise ApiError(400, "invalid_request", "This appliance has no such command.", "command")
    try:
        return COMMANDS[order.command](runtime, order.arguments)
    except ValidationError as error:
        raise ApiError(400, "invalid_request", explain(error), "arguments") from None
