"""Usage for the operator and for tenants, and the route for metrics."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import gevent
from flask import Flask, Response, request
from gevent.lock import Semaphore
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from keyturn.errors import ApiError
from keyturn.gateway import web
from keyturn.gateway.accounts import Arguments
from keyturn.gateway.aside import aside
from keyturn.gateway.desk import Desk
from keyturn.gateway.ledger import Ledger
from keyturn.gateway.metering import Books
from keyturn.gateway.orders import Command
from keyturn.protocol import limits
from keyturn.protocol.signing import BadSignature
from keyturn.protocol.usage import HOUR, MetricsToken, UsagePage, UsageQuery, UsageRow
from keyturn.runtime import call

PAGE = 2000  # users looked at, whether or not they have usage in the period
HEALTH_SECONDS = 2
PAUSE_SECONDS = 0.01

_PAGE = f"""
SELECT account, user, label, ifnull(name, ''), ifnull(plan, ''),
    sum(requests), sum(completed), sum(prompt_tokens), sum(completion_tokens)
FROM (
    SELECT * FROM meters WHERE (account, user) >= (:account, :user) AND account <= :last_account
    ORDER BY account, user LIMIT {PAGE + 1}
) AS page
LEFT JOIN usage ON meter = page.id AND hour >= :start AND hour < :end
LEFT JOIN accounts ON accounts.id = account
GROUP BY account, user ORDER BY account, user
"""


_reading, _asking = Semaphore(), WeakValueDictionary[str | None, Semaphore]()


@contextmanager
def _turn(account: str | None) -> Iterator[None]:
    """Accounts take turns, with a pause between: SQLite's log grows while any reader is open."""
    gevent.sleep()  # or a newcomer would get a lock before the waiter that has just been woken
    with _asking.setdefault(account, Semaphore()), _reading:
        gevent.sleep(PAUSE_SECONDS)
        yield


def usage_page(desk: Desk, ledger: Ledger, query: UsageQuery, only: str | None) -> UsagePage:
    """One account's, with its users' sealed names, or for the operator everyone's without."""
    start, end = query.start // HOUR, query.end // HOUR
    account, _, user = query.cursor.partition("/")
    bounds = {"account": only or account, "user": user, "last_account": only or "~"}

    with (
        _turn(only),
        closing(sqlite3.connect(desk.state.path, timeout=0, check_same_thread=False)) as db,
    ):
        ledger.require_written()
        # Both views are of this moment, so a stream in flight is never taken for a failure.
        db.execute("BEGIN").execute("SELECT 1 FROM meters LIMIT 1")
        running: Counter[tuple[str, str]] = Counter()
        for place, streams in ledger.running.items():
            running[place.account, place.user] += streams * (start <= place.hour < end)
        arguments = bounds | {"start": start, "end": end}
        found = aside(lambda: db.execute(_PAGE, arguments).fetchall())

    following = "/".join(found.pop()[:2]) if len(found) > PAGE else None
    rows = [
        UsageRow(
            account=account,
            tenant=name,
            plan=plan,
            pseudonym=user,
            label=label if only else None,
            requests=requests,
            failed=requests - completed - running[account, user],
            prompt_tokens=prompt,
            completion_tokens=completion,
        )
        for account, user, label, name, plan, requests, completed, prompt, completion in found
        if requests
    ]
    return UsagePage(rows=rows, next=following)


def commands(books: Books) -> dict[str, Command]:
    def usage(desk: Desk, arguments: Arguments) -> UsagePage:
        return usage_page(desk, books.ledger, UsageQuery.model_validate(arguments), None)

    return {"usage": usage}


def attach(app: Flask, desk: Desk, books: Books) -> None:
    metrics = books.metrics
    engine_up = metrics.gauge("engine_up", "Whether the engine can serve.")
    metrics.gauge("tenants", "Registered tenants.").set_function(lambda: desk.state.tenant_count)
    unwritten = metrics.gauge("usage_unwritten", "Rows of usage that wait for the disk.")
    unwritten.set_function(lambda: len(books.ledger.unwritten))

    @app.after_request
    def count(response: Response) -> Response:
        route = request.url_rule.rule if request.url_rule else "unknown"
        metrics.responses.labels(route, response.status_code).inc()
        return response

    @app.post("/v1/tenant/usage")
    def own_usage() -> dict[str, Any]:
        account = desk.access.account(desk.authenticate_owner())
        query = web.document(UsageQuery, limits.QUERY)
        return usage_page(desk, books.ledger, query, account.id).model_dump()

    @app.get("/metrics")
    def scrape() -> Response:
        _require_metrics_token(desk)
        try:
            call(desk.runtime.engine, "/release-key", timeout=HEALTH_SECONDS)
            engine_up.set(1)
        except ApiError:
            engine_up.set(0)
        return Response(generate_latest(metrics.registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _require_metrics_token(desk: Desk) -> None:
    scheme, _, text = request.headers.get("authorization", "").partition(" ")
    try:
        token = MetricsToken.verify(text.strip(), desk.operator)
        if scheme.lower() == "bearer" and token.exp > desk.clock():
            return
    except BadSignature:
        pass
    message = "Send an unexpired token from `keyturn operator metrics-token`."
    raise ApiError(401, "invalid_api_key", message)
