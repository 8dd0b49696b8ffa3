"""The `keyturn` command. Each command imports what it needs itself, so that help comes at once."""

import sys
from io import TextIOWrapper
from typing import cast

import typer

from keyturn.cli import (
    adapter,
    audit,
    doctor,
    evidence,
    image,
    operator,
    policy,
    proxy,
    serve,
    sharing,
    tenant,
    usage,
    verify,
)
from keyturn.cli.common import group, show_error
from keyturn.errors import KeyturnError

app = group("One language model for many tenants, each cache under its own key.")
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command()(doctor.collateral)
app.command()(verify.verify)
app.command()(proxy.proxy)
usage.attach(operator.app, tenant.app)
tenant.app.add_typer(adapter.app, name="adapter")
app.add_typer(operator.app, name="operator")
app.add_typer(tenant.app, name="tenant")
app.add_typer(policy.app, name="policy")
app.add_typer(evidence.app, name="evidence")
app.add_typer(image.app, name="image")
app.add_typer(audit.app, name="audit")
app.add_typer(sharing.app, name="sharing")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"keyturn {version('keyturn')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
    ),
) -> None:
    pass


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        app(prog_name="keyturn")
    except (KeyturnError, OSError) as error:
        show_error(str(error), as_json="--json" in sys.argv)
        sys.exit(error.exit_status if isinstance(error, KeyturnError) else 1)
