from pathlib import Path
from typing import Annotated, Literal

import typer

from keyturn.cli import accounts, backup
from keyturn.cli.common import Json, Policy, Ttl, Url, group, progress, seconds, show
from keyturn.errors import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INVITE_COLUMNS = "name", "plan", "invite"

app = group("Set up an appliance, and manage its tenants.")


@app.command()
def init(
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_DIR", help="A Hugging Face name, or a folder.")
    ] = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Write operator.key and appliance.toml."""
    from keyturn.client import operator

    made = operator.init(model)
    text = f"Key: {made['key']}\nSettings: {made['settings']}\nNext: keyturn serve --simulate"
    show(made, as_json, text)


@app.command()
def invite(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME...", help="What you call each tenant.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", metavar="FILE", help="CSV: a name on each line, and perhaps a plan."
        ),
    ] = None,
    plan: Annotated[str, typer.Option(help="For those that FILE gives none.")] = "default",
    ttl: Ttl = "7d",
    as_json: Json = False,
) -> None:
    """Print single-use invites. Works offline. One NAME gives a code, and several CSV."""
    from keyturn.client import guest_list, operator

    guests = [(name, plan) for name in names or []]
    guests += guest_list.read_guests(file, plan) if file else []
    if not guests:
        raise InputError("give a NAME, or --file")
    guest_list.refuse_repeats(guests)
    codes = operator.invites(guests, seconds(ttl))
    if len(codes) == 1 and not file:
        return show({"invite": codes[0]}, as_json, codes[0])
    # Names and codes hold nothing that CSV must quote, or that a spreadsheet takes for a formula.
    rows = [(*guest, code) for guest, code in zip(guests, codes, strict=True)]
    listed = [dict(zip(INVITE_COLUMNS, row, strict=True)) for row in rows]
    return show({"invites": listed}, as_json, "\n".join(map(",".join, [INVITE_COLUMNS, *rows])))


accounts.attach(app)
app.command()(backup.backup)
app.command()(backup.restore)


@app.command()
def sharing(
    url: Url,
    policy: Policy,
    action: Annotated[
        Literal["stop", "resume"] | None, typer.Argument(help="Left out, nothing changes.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Stop pooling at once, resume it, or show its state."""
    from keyturn.client import operator
    from keyturn.client.levels import on_offer
    from keyturn.protocol.order import Pooling, SharingArguments

    asked = SharingArguments(pooling=None if action is None else action == "resume")
    with progress("Verifying and asking"):
        answer, statement = operator.order(url, policy, "sharing", asked, Pooling)
    state = "not stopped" if answer.pooling else "stopped, and the pool is empty"
    text = f"{on_offer(statement.sharing)}\nPooling is {state}."
    show(answer.model_dump() | statement.sharing.model_dump(), as_json, text)
