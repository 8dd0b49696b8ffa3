"""The routes. Only those attached here exist."""

import time
from collections.abc import Callable
from typing import Any

from flask import Flask, Response

from keyturn.gateway import generation, models, orders, reports, web
from keyturn.gateway.access import Access
from keyturn.gateway.batching import Batcher
from keyturn.gateway.desk import Desk
from keyturn.gateway.ledger import Ledger
from keyturn.gateway.metering import Books
from keyturn.gateway.reception import Reception
from keyturn.gateway.state import State
from keyturn.protocol import limits
from keyturn.protocol.invite import operator_key
from keyturn.protocol.visit import Standing, Visit
from keyturn.runtime import Runtime, call
from keyturn_attestation.evidence import Challenge, Evidence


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
    access = Access(state, lambda tenant: standing(f"/standing/{tenant}"), clock)
    desk = Desk(runtime, settings, state, access, operator, tls_certificate, clock)
    reception = Reception(desk, lambda visit: standing("/visit", visit.model_dump_json().encode()))

    app = Flask(__name__, static_folder=None)
    app.url_map.merge_slashes = False
    app.config["PROVIDE_AUTOMATIC_OPTIONS"] = False
    app.register_error_handler(Exception, web.error_response)
    books = Books(Ledger(state.path, clock))
    generation.attach(app, desk, books)
    models.attach(app, desk)
    reports.attach(app, desk, books)
    orders.attach(app, desk, orders.COMMANDS | reports.commands(books))

    @app.get("/healthz")
    def health() -> dict[str, str]:
        call(runtime.attester, "/statement", tls_certificate)
        return {"status": "ok"}

    @app.post("/v1/evidence")
    def evidence() -> Response:
        challenge = web.document(Challenge, limits.CHALLENGE).challenge
        return Response(batcher.answer(challenge).model_dump_json(), mimetype=web.JSON)

    @app.post("/v1/tenant")
    def visit() -> dict[str, Any]:
        return reception.receive(web.document(Visit, limits.VISIT)).model_dump()

    @app.get("/v1/catalogue")
    def catalogue() -> Response:
        desk.authenticate()
        return Response(published, mimetype=web.JSON)

    return app
