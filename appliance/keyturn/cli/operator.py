from typing import Annotated

import typer

from keyturn.cli.common import Json, Ttl, group, seconds, show

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = group("Set up an appliance, and invite tenants.")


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
