"""Options and output that the commands share."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.errors import InputError

if TYPE_CHECKING:
    from keyturn_attestation.claims import Check

MARKS = {True: ("ok  ", "green"), False: ("FAIL", "red"), None: ("--  ", "yellow")}
DAY = 86_400
UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Url = Annotated[str, typer.Option("--url", metavar="URL", help="The appliance, https://HOST:PORT.")]
Policy = Annotated[Path, typer.Option(metavar="FILE", help="The release policy, a TOML file.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Default: appliance.toml in the home.")
]
At = Annotated[
    str | None, typer.Option(metavar="TIME", help="Judge at this time (ISO 8601, UTC), not now.")
]
KeepEvidence = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Keep the evidence here, for an auditor.")
]
Ttl = Annotated[str, typer.Option(metavar="TIME", help="How long it lasts: 90s, 15m, 12h, 30d.")]


def group(description: str) -> typer.Typer:
    # Plain help loads faster, and pretty tracebacks can show variables that hold keys.
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def seconds(duration: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([smhdwy])", duration.strip().lower())
    if not match or not 0 < (length := float(match[1]) * UNITS[match[2]]) <= 100 * UNITS["y"]:
        raise InputError(
            f"{duration!r} is no duration: write a number and a unit, such as 15m, 12h or 30d, "
            "up to 100y"
        )
    return length


def moment(text: str | None) -> datetime:
    try:
        time = datetime.now(UTC) if text is None else datetime.fromisoformat(text.strip().upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        raise InputError("--at takes a time such as 2027-01-31 or 2027-01-31T12:00Z") from None


def printable(text: str) -> str:
    """Some of what is shown comes from an unverified server, which must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else " " for letter in text)


def show(result: Mapping[str, object], as_json: bool, text: str) -> None:
    lines = "\n".join(map(printable, text.split("\n")))
    typer.echo(json.dumps(result, indent=2) if as_json else lines)


def show_checks(checks: Iterable[Check]) -> None:
    for check in checks:
        mark, colour = MARKS[check.passed]
        typer.echo(f"{typer.style(mark, colour)}  {check.name:<17} {printable(check.detail)}")


def show_error(message: str, as_json: bool) -> None:
    typer.echo(f"keyturn: {printable(message)}", err=True)
    if as_json:
        typer.echo(json.dumps({"error": {"message": message}}))


@contextmanager
def progress(message: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(message)):
        yield
