"""The chat and completions routes."""

from contextlib import ExitStack, closing
from functools import partial

from flask import Flask, Response, request

from keyturn.gateway import web
from keyturn.gateway.desk import Desk
from keyturn.gateway.relay import Relay
from keyturn.gateway.schemas import Chat, Completion, Generation
from keyturn.protocol import limits


def attach(app: Flask, desk: Desk) -> None:
    def generate(schema: type[Generation]) -> Response:
        token = desk.authenticate()
        generation = schema.parse(web.body(limits.GENERATION))
        body, client = generation.for_engine(), request.environ["gunicorn.socket"]
        recheck = partial(desk.access.recheck, token)

        def relay(named: dict[str, str]) -> Response:
            with ExitStack() as cleanup:
                engine = cleanup.enter_context(closing(Relay(desk.runtime.engine, client)))
                if not generation.stream:
                    reply = engine.whole(schema.route, body, named)
                    recheck()
                    return Response(reply, mimetype=web.JSON)
                events = engine.stream(schema.route, body, named, recheck)
                response = Response(events, mimetype="text/event-stream")
                response.call_on_close(cleanup.pop_all().close)
                return response

        return desk.as_tenant(token, relay)

    @app.post(Chat.route)
    def chat() -> Response:
        return generate(Chat)

    @app.post(Completion.route)
    def completion() -> Response:
        return generate(Completion)
