from typing import Annotated, Literal

import typer

from keyturn.cli import accounts
from keyturn.cli.common import Json, Policy, Ttl, Url, group, progress, seconds, show

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
    name: Annotated[str, typer.Argument(metavar="NAME", help="What you call this tenant.")],
    plan: Annotated[str, typer.Option(help="Recorded with the tenant.")] = "default",
    ttl: Ttl = "7d",
    as_json: Json = False,
) -> None:
    """Print a single-use invite code. Works offline."""
    from keyturn.client import operator

    code = operator.invite(name, plan, seconds(ttl))
    show({"invite": code}, as_json, code)


accounts.attach(app)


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
