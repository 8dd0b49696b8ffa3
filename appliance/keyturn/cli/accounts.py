"""The operator's commands on a running appliance's tenants and plans."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.common import Json, Policy, Ttl, Url, progress, seconds, show
from keyturn.columns import aligned

if TYPE_CHECKING:
    from keyturn.client.operator import Console

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant, as you invited it.")]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="As you invited them.")]

NOT_CLEARED = (
    "Tokens are refused already. Keys, cache and adapters could not be cleared away yet; "
    "the appliance keeps trying."
)


def attach(app: typer.Typer) -> None:
    for command in (tenants, suspend, resume, plans, plan, remove, reinvite):
        app.command()(command)


@contextmanager
def connected(url: str, policy: Path, doing: str = "Verifying and asking") -> Iterator[Console]:
    from keyturn.client.operator import Console

    with progress(doing), Console(url, policy) as console:
        yield console


def tenants(url: Url, policy: Policy, as_json: Json = False) -> None:
    """List the tenants, with their status and plan."""
    with connected(url, policy) as console:
        listed = list(console.tenants())
    rows = [("NAME", "STATUS", "KEY", "PLAN")]
    for each in listed:
        note = "" if each.plan_defined else " (undefined, so default applies)"
        rows.append((each.name, each.status, (each.id or "none")[:16], each.plan + note))
    text = aligned(rows, left=range(4))
    show({"tenants": [each.model_dump() for each in listed]}, as_json, text)


def suspend(names: Names, url: Url, policy: Policy, as_json: Json = False) -> None:
    """Refuse these tenants' requests, and end the running ones."""
    with connected(url, policy) as console:
        answer = console.suspend(names)
    show(answer.model_dump(), as_json, f"Suspended: {', '.join(names)}")


def resume(names: Names, url: Url, policy: Policy, as_json: Json = False) -> None:
    """End a suspension."""
    with connected(url, policy) as console:
        answer = console.resume(names)
    show(answer.model_dump(), as_json, f"Resumed: {', '.join(names)}")


def plans(
    url: Url,
    policy: Policy,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="TOML, with a table for each plan.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the plans, or replace them with a file's."""
    from keyturn.files import read_toml
    from keyturn.protocol.accounts import PlanBook

    replacement = read_toml(file, PlanBook).root if file else None
    with connected(url, policy) as console:
        book = {name: plan.model_dump() for name, plan in console.plans(replacement).items()}
    tables = [
        (f'["{name}"]' if "." in name else f"[{name}]")
        + "".join(f"\n{key} = {value}" for key, value in limits.items() if value is not None)
        for name, limits in book.items()
    ]
    show({"plans": book}, as_json, "\n\n".join(tables))


def plan(
    name: Name,
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="One of `operator plans`.")],
    url: Url,
    policy: Policy,
    as_json: Json = False,
) -> None:
    """Move a tenant to another plan, from its next request."""
    with connected(url, policy) as console:
        answer = console.assign(name, plan)
    show(answer.model_dump(), as_json, f"{name} is on the plan {plan}.")


def remove(names: Names, url: Url, policy: Policy, as_json: Json = False) -> None:
    """Drop these tenants with their keys, cache and adapters. Their usage is kept."""
    with connected(url, policy) as console:
        answer = console.remove(names)
    if not answer.cleared:
        typer.echo(NOT_CLEARED, err=True)
    show(answer.model_dump(), as_json, f"Removed: {', '.join(names)}")


def reinvite(name: Name, url: Url, policy: Policy, ttl: Ttl = "7d", as_json: Json = False) -> None:
    """Block a lost or stolen key for good. Prints an invite for its successor."""
    lifetime = seconds(ttl)
    with connected(url, policy) as console:
        code, answer = console.reinvite(name, lifetime)
    if not answer.cleared:
        typer.echo(NOT_CLEARED, err=True)
    show({"invite": code, "cleared": answer.cleared}, as_json, code)
