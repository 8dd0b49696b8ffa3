from pathlib import Path
from typing import Annotated

import typer

from keyturn.cli.accounts import connected
from keyturn.cli.common import Json, Policy, Url, progress, show
from keyturn.errors import InputError

NAMES_SHOWN = 20

File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup.")]


def backup(
    file: File,
    url: Url,
    policy: Policy,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite FILE.")] = False,
    as_json: Json = False,
) -> None:
    """Save tenants, plans, usage and encrypted adapters. The appliance keeps serving."""
    from keyturn.client import backups

    if file.exists() and not (replace and file.is_file()):
        raise InputError(f"{file} exists already; name another, or give --replace for a file")
    with connected(url, policy, "Backing up") as console:
        backups.back_up(console, file, replace=replace)
    size = file.stat().st_size
    show({"file": str(file), "bytes": size}, as_json, f"Wrote {file}, {size:,} bytes.")


def restore(file: File, url: Url, policy: Policy, as_json: Json = False) -> None:
    """Bring back what a backup has and the appliance lacks. Later changes stay."""
    from keyturn.client import backups

    with progress("Checking the file"):
        inspected = backups.inspect(file)
    with connected(url, policy, "Restoring") as console:
        restored = backups.restore(console, file, inspected)
    lines = [
        f"Tenants brought back: {_some(restored.returned)}",
        f"Adapter files brought back: {restored.adapter_files:,}",
    ]
    if restored.left_out:
        lines.append(f"Left out, since another has the name or key: {_some(restored.left_out)}")
    show(restored.model_dump(), as_json, "\n".join(lines))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more or "none"
