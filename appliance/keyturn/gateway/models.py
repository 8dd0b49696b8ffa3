"""The routes that list a tenant's models, and take its adapters."""

from typing import Any

from flask import Flask

from keyturn.errors import model_not_found
from keyturn.gateway.desk import Desk
from keyturn.runtime import call


def attach(app: Flask, desk: Desk) -> None:
    created = int(desk.clock())

    def listed() -> list[dict[str, Any]]:
        token = desk.authenticate()
        desk.as_tenant(token, lambda named: call(desk.runtime.engine, "/admission", None, named))
        return [
            {"id": name, "object": "model", "created": created, "owned_by": "keyturn"}
            for name in desk.settings.model_names
        ]

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"object": "list", "data": listed()}

    @app.get("/v1/models/<path:name>")
    def one_model(name: str) -> dict[str, Any]:
        for model in listed():
            if model["id"] == name:
                return model
        raise model_not_found(desk.settings.model_name)
