from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from keyturn.cli.common import Json, group, show, show_error
from keyturn.cli.operator import DEFAULT_MODEL
from keyturn.errors import KeyturnError

app = group("Check the appliance's defences for yourself.")


@app.command()
def cache(
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_DIR", help="A Hugging Face name, or a folder.")
    ] = DEFAULT_MODEL,
    tokens: Annotated[
        int, typer.Option(min=64, max=8192, help="The prompt's length, if the model takes it.")
    ] = 1024,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the first layer's raw rows here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try to read a prompt back from the engine's raw cache, in each mode."""
    if not find_spec("vllm"):
        raise KeyturnError("this install is the client only; add keyturn's `appliance` extra")

    from keyturn import logs
    from keyturn.engine.audit.command import audit_cache

    logs.start("audit")
    report = audit_cache(model, tokens, dump)
    failures = report.failures()
    verdict = "Failed." if failures else "Passed: the sealed cache gave back no more than chance."
    show(report.document(), as_json, f"{report.table()}\n{verdict}")
    for failure in failures:
        show_error(failure, as_json=False)
    if failures:
        raise typer.Exit(1)
