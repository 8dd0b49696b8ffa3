from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from keyturn.cli.common import Json, group, show, show_error
from keyturn.cli.operator import DEFAULT_MODEL
from keyturn.errors import InputError, KeyturnError

CLIENT_ONLY = "this install is the client only; add keyturn's `appliance` extra"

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
        raise KeyturnError(CLIENT_ONLY)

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


@app.command()
def isolation(
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Your appliance; needs operator.key. Default: a simulated one, for this run.",
        ),
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --url: the release policy.")
    ] = None,
    plan: Annotated[
        str, typer.Option(metavar="NAME", help="With --url: the plan of the suite's tenants.")
    ] = "default",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_DIR", help=f"Without --url: what to serve. Default: {DEFAULT_MODEL}."
        ),
    ] = None,
    tokens: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=256, help="Of each answer. A long one has eight times as many."
        ),
    ] = 12,
    as_json: Json = False,
) -> None:
    """Set up seven tenants, and look for traces of one in another's answers.

    Exits with 1 if it finds any, or could not have. Its tenants are erased and removed afterwards.
    """
    if url is None and (policy or plan != "default"):
        raise InputError("--policy and --plan go with --url")
    if url is not None and (policy is None or model is not None):
        raise InputError("--url needs --policy, and takes no --model: the appliance has its own")
    if url is None and not find_spec("vllm"):
        raise InputError(f"give --url and --policy. For a simulated appliance: {CLIENT_ONLY}")

    from keyturn.client.isolation import report
    from keyturn.client.isolation.run import run
    from keyturn.client.isolation.trial import trial_appliance
    from keyturn.client.probing.crowd import Crowd, signals_as_ctrl_c

    tell = partial(typer.echo, err=True)
    with signals_as_ctrl_c(), ExitStack() as stack:
        if url is None or policy is None:
            tell("Starting a simulated appliance. To audit your own, give --url and --policy.")
            url, policy = stack.enter_context(trial_appliance(model or DEFAULT_MODEL))
        verdict = run(stack.enter_context(Crowd(url, policy, "audit", plan)), tokens, tell)
        tell("Erasing and removing the tenants")
    show(report.document(verdict), as_json, report.text(verdict))
    if verdict.result != "pass":
        raise typer.Exit(1)
