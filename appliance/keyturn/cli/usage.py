"""`operator usage`, `operator metrics` and `tenant usage`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.common import Json, Policy, Ttl, Url, progress, seconds, show
from keyturn.cli.tables import as_csv, as_table
from keyturn.cli.tenant import Name, OtherPolicy, OtherUrl, User, tenant_named
from keyturn.errors import InputError

if TYPE_CHECKING:
    from keyturn.client.periods import Period
    from keyturn.client.usage import Row

Whole = Annotated[
    str | None,
    typer.Option(
        "--period",
        "--month",
        metavar="PERIOD",
        help="A UTC month or day: 2027-01, 2027-01-31, today, last-month. Default: this month.",
    ),
]
First = Annotated[
    str | None, typer.Option("--from", metavar="TIME", help="The first month, day or hour.")
]
Last = Annotated[
    str | None,
    typer.Option(
        "--to", metavar="TIME", help="The last month or day, included, or the hour to stop at."
    ),
]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def attach(operator: typer.Typer, tenant: typer.Typer) -> None:
    operator.command("usage")(everyones_usage)
    operator.command()(metrics)
    operator.command()(metrics_token)
    tenant.command("usage")(own_usage)


def everyones_usage(
    url: Url,
    policy: Policy,
    whole: Whole = None,
    first: First = None,
    last: Last = None,
    by_user: Annotated[
        bool, typer.Option("--by-user", help="A row for each user, under a pseudonym.")
    ] = False,
    csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Show each tenant's requests and tokens."""
    from keyturn.client import usage

    period = _period(whole, first, last, csv and as_json)
    with progress("Verifying and asking"):
        rows = usage.of_everyone(url, policy, period)
    if by_user:
        _export(period, ["tenant", "account", "plan", "pseudonym"], rows, csv, as_json)
    else:
        _export(period, ["tenant", "account", "plan"], usage.by_account(rows), csv, as_json)


def own_usage(
    name: Name,
    whole: Whole = None,
    first: First = None,
    last: Last = None,
    user: User = None,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Show each user's requests and tokens."""
    from keyturn.client import usage

    period = _period(whole, first, last, csv and as_json)
    with progress("Verifying and asking"):
        rows = usage.of_tenant(tenant_named(name, url, policy), period, user)
    _export(period, ["user", "pseudonym"], rows, csv, as_json)


def metrics(url: Url, policy: Policy, as_json: Json = False) -> None:
    """Print the appliance's metrics, as Prometheus reads them."""
    from keyturn.client import usage

    with progress("Verifying and asking"):
        text = usage.metrics(url, policy).strip()
    samples = (line.rpartition(" ") for line in text.split("\n") if not line.startswith("#"))
    show({series: float(value) for series, _, value in samples}, as_json, text)


def metrics_token(ttl: Ttl = "90d", as_json: Json = False) -> None:
    """Print a token that reads /metrics and nothing else. Works offline."""
    from keyturn.client import usage

    token = usage.metrics_token(seconds(ttl))
    show({"token": token}, as_json, token)


def _period(whole: str | None, first: str | None, last: str | None, two_formats: bool) -> Period:
    from keyturn.client.periods import Period

    if two_formats:
        raise InputError("choose --csv or --json")
    return Period.typed(whole, first, last, datetime.now(UTC))


def _export(period: Period, names: list[str], rows: list[Row], csv: bool, as_json: bool) -> None:
    from keyturn.client.periods import iso
    from keyturn.client.usage import COUNTS, total

    start, end, columns = iso(period.start), iso(period.end), [*names, *COUNTS]
    if csv:
        dated = [row | {"start": start, "end": end} for row in rows]
        typer.echo(as_csv([*columns, "start", "end"], dated), nl=False)
        return
    shown = [name for name in columns if name != "account"]
    table = as_table(shown, [*rows, dict.fromkeys(names, "") | {names[0]: "(all)"} | total(rows)])
    result = {"start": start, "end": end, "usage": rows, "total": total(rows)}
    show(result, as_json, f"From {start} up to {end}\n{table}")
