from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from keyturn.cli.common import At, Json, moment, printable, progress, show, show_checks
from keyturn.cli.options import PolicyOrEnvironment
from keyturn.errors import ApiError, AttestationRefused, InputError, Unreachable

if TYPE_CHECKING:
    from keyturn.client.verdict import Verdict


def verify(
    source: Annotated[str, typer.Argument(metavar="URL", help="An appliance, or saved evidence.")],
    policy: PolicyOrEnvironment = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the evidence for an auditor.")
    ] = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Check an appliance's evidence against a policy."""
    from keyturn.client.http import appliance_url
    from keyturn.client.levels import on_offer
    from keyturn.client.verdict import Verdict
    from keyturn.client.verification import find_policy, verify_live, verify_saved
    from keyturn.files import read_json, write_json
    from keyturn_attestation.claims import Claims
    from keyturn_attestation.evidence import AnyEvidence

    rules = find_policy(policy)()
    if "://" not in source:
        if not Path(source).exists():
            raise InputError(f"{source} is neither a file nor a URL that begins with https://")
        verdict = verify_saved(read_json(Path(source), AnyEvidence).current, rules, moment(at))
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
    summary, notes = "Refused. Send this appliance nothing.", []
    if verdict.accepted and isinstance(claims := verdict.claims, Claims):
        hardware = "SIMULATED hardware" if claims.simulated else "confidential hardware"
        summary = f"Accepted: {claims.statement.model_name} on {hardware}."
        notes.append(on_offer(claims.statement.sharing))
    conclude(verdict, as_json, summary, notes)


def conclude(
    verdict: Verdict, as_json: bool, summary: str | None = None, notes: Sequence[str] = ()
) -> NoReturn:
    from dataclasses import asdict

    if as_json:
        result = {
            "accepted": verdict.accepted,
            "reasons": verdict.reasons,
            "unchecked": [check.name for check in verdict.checks if check.passed is None],
            "claims": verdict.claims.model_dump(mode="json") if verdict.claims else {},
            "checks": [asdict(check) for check in verdict.checks],
        }
        show(result, as_json, "")
    else:
        show_checks(verdict.checks)
        for note in notes:
            typer.echo(printable(note))
        summary = summary or ("Accepted, as far as checked." if verdict.accepted else "Refused.")
        typer.secho(printable(summary), fg=None if verdict.accepted else "red", bold=True)
    raise typer.Exit(0 if verdict.accepted else 1)


def _holds_evidence(path: Path) -> bool:
    """`--save` replaces earlier evidence, but never a key file that was named by mistake."""
    from keyturn.files import read_json
    from keyturn_attestation.evidence import AnyEvidence

    try:
        return path.exists() and (not path.stat().st_size or bool(read_json(path, AnyEvidence)))
    except InputError:
        return False
