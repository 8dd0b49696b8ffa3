from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.common import Json, Policy, printable, progress, show
from keyturn.errors import ApiError, AttestationRefused, InputError, Unreachable

if TYPE_CHECKING:
    from keyturn.client.verification import Verdict

MARKS = {True: ("ok  ", "green"), False: ("FAIL", "red"), None: ("--  ", "yellow")}


def verify(
    source: Annotated[str, typer.Argument(metavar="URL", help="An appliance, or saved evidence.")],
    policy: Policy,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the evidence for an auditor.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Judge saved evidence at this time (ISO 8601, UTC)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check an appliance's evidence against a policy."""
    from dataclasses import asdict

    from keyturn.client.http import appliance_url
    from keyturn.client.verification import Verdict, load_policy, verify_live, verify_saved
    from keyturn.files import read_json, write_json
    from keyturn_attestation.evidence import Evidence

    rules = load_policy(policy)
    if "://" not in source:
        if not Path(source).exists():
            raise InputError(f"{source} is neither a file nor a URL that begins with https://")
        verdict = verify_saved(read_json(Path(source), Evidence), rules, _time(at))
    elif at:
        raise InputError("--at is for saved evidence; a running appliance is judged now")
    else:
        try:
            with progress("Fetching evidence"):
                verdict = verify_live(appliance_url(source), rules)
        except (Unreachable, ApiError, AttestationRefused) as error:
            verdict = Verdict.failed("connection", str(error))

    if save and verdict.evidence:
        write_json(save, verdict.evidence, replace=_holds_evidence(save))
    if as_json:
        result = {
            "accepted": verdict.accepted,
            "reasons": verdict.reasons,
            "claims": verdict.claims.model_dump(mode="json") if verdict.claims else {},
            "checks": [asdict(check) for check in verdict.checks],
        }
        show(result, as_json, "")
    else:
        _report(verdict)
    raise typer.Exit(0 if verdict.accepted else 1)


def _holds_evidence(path: Path) -> bool:
    """`--save` replaces earlier evidence, but never a key file that was named by mistake."""
    from keyturn.files import read_json
    from keyturn_attestation.evidence import Evidence

    try:
        return path.exists() and (not path.stat().st_size or bool(read_json(path, Evidence)))
    except InputError:
        return False


def _time(text: str | None) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper()) if text else datetime.now(UTC)
    except ValueError:
        raise InputError("--at takes a time such as 2027-01-31 or 2027-01-31T12:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _report(verdict: "Verdict") -> None:
    for check in verdict.checks:
        mark, colour = MARKS[check.passed]
        typer.echo(f"{typer.style(mark, colour)}  {check.name:<16} {printable(check.detail)}")
    if verdict.accepted and (claims := verdict.claims):
        hardware = "SIMULATED hardware" if claims.simulated else "confidential hardware"
        typer.secho(f"Accepted: {printable(claims.statement.model_name)} on {hardware}.", bold=True)
    else:
        typer.secho("Refused. Send this appliance nothing.", fg="red", bold=True)
