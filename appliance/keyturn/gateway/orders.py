"""What the gateway does on the operator's order. Each command checks its own arguments."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gevent
from flask import Flask, Response, request
from pydantic import ValidationError

from keyturn.errors import ApiError, explain
from keyturn.gateway import accounts, web
from keyturn.gateway.accounts import Arguments
from keyturn.gateway.backups import transfer
from keyturn.gateway.desk import Desk
from keyturn.protocol.backup import BackupArguments, RestoreArguments
from keyturn.protocol.order import ORDER, Pooling, SharingArguments, SignedOrder
from keyturn.runtime import call
from keyturn_attestation.claims import Document

Command = Callable[[Desk, Arguments], Document]


def _sharing(desk: Desk, arguments: Arguments) -> Pooling:
    asked = SharingArguments.model_validate(arguments)
    change = None if asked.pooling is None else asked.model_dump_json().encode()
    return Pooling.model_validate_json(call(desk.runtime.engine, "/pooling", change))


COMMANDS: dict[str, Command] = {
    "sharing": _sharing,
    "tenants": accounts.tenants,
    "suspend": accounts.suspend,
    "resume": accounts.resume,
    "remove": accounts.remove,
    "reinvite": accounts.reinvite,
    "plan": accounts.plan,
    "plans": accounts.plans,
}


def attach(app: Flask, desk: Desk, commands: Mapping[str, Command]) -> None:
    gevent.spawn(transfer.clear_scratch, desk)
    gevent.spawn(desk.departures.watch)

    @app.post("/v1/operator")
    def obey() -> dict[str, Any]:
        order = web.document(SignedOrder, ORDER).verify(desk.operator, desk.tls_certificate)
        if order.command not in commands:
            raise ApiError(400, "invalid_request", "This appliance has no such command.", "command")
        with _checking_arguments():
            return commands[order.command](desk, order.arguments).model_dump()

    @app.get("/v1/operator/backup")
    def backup() -> Response:
        bearer_order(desk, "backup", BackupArguments)
        return transfer.backup(desk)

    @app.post("/v1/operator/restore")
    def restore() -> dict[str, Any]:
        return transfer.restore(desk, bearer_order(desk, "restore", RestoreArguments)).model_dump()


def bearer_order[Asked: Document](desk: Desk, command: str, arguments: type[Asked]) -> Asked:
    """For a route whose body or answer is a file, and whose order is in `Authorization`."""
    text = request.headers.get("authorization", "").partition(" ")[2]
    order = SignedOrder(order=text).verify(desk.operator, desk.tls_certificate)
    if order.command != command:
        raise ApiError(400, "invalid_request", "This order is for another route.", "command")
    with _checking_arguments():
        return arguments.model_validate(order.arguments)


@contextmanager
def _checking_arguments() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ApiError(400, "invalid_request", explain(error), "arguments") from None
