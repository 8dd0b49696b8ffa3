from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.common import Json, group, progress, show
from keyturn.cli.tenant import Name, OtherPolicy, OtherUrl, tenant_named

if TYPE_CHECKING:
    from keyturn.protocol.adapters import Listed

app = group("This tenant's LoRA adapters.")

Adapter = Annotated[
    str, typer.Argument(metavar="ADAPTER", help="What requests give as their `model`.")
]
STATES = {
    "served": "served",
    "other_model": "kept, but added for another base model",
    "over_plan": "kept, but beyond the plan's number",
    "over_limits": "kept, but beyond the appliance's present limits",
    "missing": "its file is missing or damaged: add it again, or remove this id",
}


@app.command()
def add(
    name: Name,
    adapter: Adapter,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="As PEFT has saved it.")],
    any_base: Annotated[
        bool, typer.Option("--any-base", help="Even if it names another base model.")
    ] = False,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    as_json: Json = False,
) -> None:
    """Upload an adapter, or replace the one of that name."""
    from keyturn.client import adapters
    from keyturn.files import expand

    tenant, upload = tenant_named(name, url, policy), adapters.Upload.of_folder(expand(folder))
    with progress("Uploading"):
        added = adapters.add(tenant, adapter, upload, any_base=any_base)
    show(added.model_dump(), as_json, f"Added {adapter}. Requests name it as their model.")


@app.command("list")
def list_(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Show each adapter, and whether it is served."""
    from keyturn.client import adapters

    listed = adapters.listed(tenant_named(name, url, policy))
    width = max((len(each.name or each.id) for each in listed), default=0)
    text = "\n".join(_line(each, width) for each in listed) or f"{name} has no adapters."
    show({"adapters": [each.model_dump() for each in listed]}, as_json, text)


@app.command()
def remove(
    name: Name,
    adapter: Adapter,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    as_json: Json = False,
) -> None:
    """Stop serving an adapter, and delete it."""
    from keyturn.client import adapters

    adapters.remove(tenant_named(name, url, policy), adapter)
    show({"removed": adapter}, as_json, f"Removed {adapter}.")


def _line(adapter: Listed, width: int) -> str:
    facts = ""
    if adapter.size and adapter.created:
        added = datetime.fromtimestamp(adapter.created, UTC)
        facts = f"rank {adapter.rank:<3} {adapter.size / 2**20:7.1f} MiB  {added:%Y-%m-%d %H:%MZ}  "
    return f"{adapter.name or adapter.id:<{width}}  {facts}{STATES[adapter.state]}"
