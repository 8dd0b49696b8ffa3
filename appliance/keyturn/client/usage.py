"""Fetching usage and metrics."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from keyturn.client import operator
from keyturn.client.periods import Period
from keyturn.client.tenant import Tenant
from keyturn.protocol.tokens import open_name, user_id
from keyturn.protocol.usage import MetricsToken, UsagePage, UsageQuery, UsageRow

COUNTS = ("requests", "failed", "prompt_tokens", "completion_tokens", "total_tokens")
OWN_TOKEN_SECONDS = 3600  # the appliance's clock may differ

Row = dict[str, str | int]


def of_everyone(url: str, policy: Path, period: Period) -> list[Row]:
    """A row for each user of each account."""
    with operator.Console(url, policy) as console:
        rows = list(_pages(period, lambda query: console.order("usage", query, UsagePage)))
    rows.sort(key=lambda row: (row.tenant.lower(), row.account, row.pseudonym))
    return [
        {"tenant": row.tenant, "account": row.account, "plan": row.plan} | _counts(row)
        for row in rows
    ]


def of_tenant(tenant: Tenant, period: Period, only_user: str | None) -> list[Row]:
    """A row for each user, named unless its tokens are too old to carry the name."""
    line, token = tenant.as_owner()
    identity = tenant.store.read().identity
    rows = _pages(period, lambda query: line.ask("/v1/tenant/usage", UsagePage, query, token))
    if only_user is not None:
        pseudonym = user_id(identity, only_user)
        named = [(only_user, row) for row in rows if row.pseudonym == pseudonym]
    else:
        named = [(open_name(identity, row.pseudonym, row.label or "") or "", row) for row in rows]
    named.sort(key=lambda pair: (pair[0], pair[1].pseudonym))
    return [{"user": name} | _counts(row) for name, row in named]


def total(rows: list[Row]) -> Row:
    return {name: sum(int(row[name]) for row in rows) for name in COUNTS}


def by_account(rows: list[Row]) -> list[Row]:
    accounts: dict[tuple[str | int, ...], list[Row]] = {}
    names = "tenant", "account", "plan"
    for row in rows:
        accounts.setdefault(tuple(row[name] for name in names), []).append(row)
    return [dict(zip(names, key, strict=True)) | total(users) for key, users in accounts.items()]


def metrics_token(lifetime: float) -> str:
    return MetricsToken(exp=math.ceil(time.time() + lifetime)).sign(operator.read_key())


def metrics(url: str, policy: Path) -> str:
    with operator.Console(url, policy) as console:
        token = metrics_token(OWN_TOKEN_SECONDS)
        with console.line.open("GET", "/metrics", token=token) as response:
            return response.read().decode()


def _pages(period: Period, ask: Callable[[UsageQuery], UsagePage]) -> Iterator[UsageRow]:
    start, end = int(period.start.timestamp()), int(period.end.timestamp())
    cursor: str | None = ""
    while cursor is not None:
        page = ask(UsageQuery(start=start, end=end, cursor=cursor))
        yield from page.rows
        cursor = page.next


def _counts(row: UsageRow) -> Row:
    counts = row.model_dump(include={"pseudonym", *COUNTS})
    return counts | {"total_tokens": row.prompt_tokens + row.completion_tokens}
