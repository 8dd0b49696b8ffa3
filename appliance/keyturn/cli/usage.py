"""`operator usage`, `operator metrics` and `tenant usage`."""

import typer


def attach(operator: typer.Typer, tenant: typer.Typer) -> None:
    pass
