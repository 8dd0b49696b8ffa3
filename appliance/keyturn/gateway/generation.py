"""The chat and completions routes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain

from flask import Flask, Response, request

from keyturn.errors import ApiError, engine_unavailable, key_withdrawn
from keyturn.gateway import web
from keyturn.gateway.desk import Desk
from keyturn.gateway.metering import CLIENT_LEFT, Books, Meter
from keyturn.gateway.relay import DONE, Relay
from keyturn.gateway.schemas import Chat, Completion, Generation
from keyturn.protocol import limits


def attach(app: Flask, desk: Desk, books: Books) -> None:
    def generate(schema: type[Generation]) -> Response:
        token = desk.authenticate()
        generation = schema.parse(web.body(limits.GENERATION))
        body, client = generation.for_engine(), request.environ["gunicorn.socket"]
        recheck = partial(desk.access.recheck, token)
        meter = Meter(books, desk.access.account(token), desk.access.plan(token), token)

        def relay(named: dict[str, str]) -> Response:
            meter.begin()
            with ExitStack() as cleanup:
                engine = Relay(desk.runtime.engine, client, meter, recheck)
                cleanup.callback(engine.close)
                if not generation.stream:
                    reply = engine.whole(schema.route, body, named)
                    meter.end()
                    return Response(reply, mimetype=web.JSON)
                events = engine.stream(schema.route, body, named, generation.choices)
                # vLLM checks some of a request only as it starts, so the status waits for an event.
                first = next(events)
                events = _delivered(chain([first], events), meter)
                response = Response(events, mimetype="text/event-stream")
                response.call_on_close(meter.abandon)
                response.call_on_close(cleanup.pop_all().close)
                return response

        try:
            meter.enter(generation)
            response = desk.as_tenant(token, relay)
        except Exception as error:
            response = web.error_response(error)
            if meter.abandoned:  # or the metrics would show a failure of the appliance's
                response.status_code = CLIENT_LEFT
            meter.end(response.status_code)
        response.headers.update(meter.headers())
        return response

    @app.post(Chat.route)
    def chat() -> Response:
        return generate(Chat)

    @app.post(Completion.route)
    def completion() -> Response:
        return generate(Completion)


def _delivered(events: Iterator[bytes], meter: Meter) -> Iterator[bytes]:
    """The meter ends before the last event, so whoever has that finds its slot free."""
    try:
        for event in events:
            meter.deliver()
            yield event
    except ApiError as error:
        # With part of the answer sent, it is too late to begin again under the newer record.
        failure = key_withdrawn() if error.code == "stale_record" else error
    except Exception:
        logging.getLogger("keyturn").exception("a stream failed")
        failure = engine_unavailable()
    else:
        meter.end()
        yield DONE
        return
    meter.end(failure.status)
    yield failure.event()
