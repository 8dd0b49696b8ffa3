from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.bill import Seed
from keyturn.cli.common import Json, progress, show
from keyturn.errors import InputError

if TYPE_CHECKING:
    from keyturn_policies.probe.statistics import Curve

LEAST_Q = 0.0001  # grinding one sponsor's seed takes 1 / q tries
STOP = "keyturn operator sharing stop"


def probe(
    q: Annotated[
        float | None,
        typer.Option("--q", metavar="Q", help="The chance of being a sponsor. Default: 0.02."),
    ] = None,
    seed: Seed = 0,
    games: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=2,
            max=10**7,
            help="Games against the pool. Fewer go past 10 probes, and a control gets a tenth.",
        ),
    ] = 20_000,
    probes: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=1,
            max=10**8,
            help="The adversary's requests in the longest game. A control's end at 2,000.",
        ),
    ] = 10**6,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the curves: .svg, .png or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Play the guessing game: can other tenants tell whether a target sent an item?

    Exits with 1 if the pool fails the stop rule. The controls are meant to fall.
    """
    from keyturn.plots import check_can_plot
    from keyturn_policies.sharing import DEFAULT_Q

    if plot:
        check_can_plot(plot)
    curves, verdict = _simulate(DEFAULT_Q if q is None else q, seed, games, probes)
    _present(curves, verdict, plot, as_json)


def _simulate(q: float, seed: int, games: int, probes: int) -> tuple[dict[str, "Curve"], str]:
    from random import Random

    from keyturn_policies.probe.contenders import contenders, positive_controls
    from keyturn_policies.probe.game import control_schedule, measure, schedule

    if not LEAST_Q <= q <= 1:
        raise InputError(f"--q is a chance, from {LEAST_Q} to 1")
    curves = {}
    for name, contender in contenders(q).items():
        pairs = (schedule if name == "pool" else control_schedule)(games, probes)
        with progress(f"Playing against {name}"):
            curves[name] = measure(contender, pairs, q, Random(f"{name} {seed}"))
    standing = [name for name in positive_controls(q) if not curves[name].must_stop]
    return curves, _verdict(curves["pool"], standing)


def _verdict(pool: "Curve", standing: list[str]) -> str:
    if pool.must_stop:
        return (
            f"Stop pooling: at {pool.probes_needed:,} probes, the pool leaks more than "
            f"q = {pool.q:g}. Run `{STOP}`."
        )
    if standing or not pool.decisive_up_to:
        return (
            f"Inconclusive: {', '.join(standing) or 'a control'} did not fall, so this run might "
            "miss a leak. Raise --games or --probes, or lower --q."
        )
    longest = pool.points[-1].probes
    verdict = (
        f"Passed: every control fell, and the pool's lower bound stayed at or below q = {pool.q:g} "
        f"up to {longest:,} probes.\nThe stop rule does not call for `{STOP}`."
    )
    if pool.decisive_up_to < longest:
        verdict += (
            f"\nPast {pool.decisive_up_to:,} probes, the games were too few to show a leak. "
            "Raise --games for that."
        )
    return verdict


def _present(curves: Mapping[str, "Curve"], verdict: str, plot: Path | None, as_json: bool) -> None:
    from keyturn import curves as views

    if plot:
        views.plot(curves, plot)
    reports = {name: curve.report() for name, curve in curves.items()}
    effort = (
        "A probe is one request from the adversary. Games against the pool, and how many probes "
        f"they ran to:\n{views.effort(curves['pool'])}."
    )
    show(reports, as_json, f"{views.table(curves)}\n\n{effort}\n\n{verdict}")
    if as_json:
        typer.echo(verdict, err=True)
    if curves["pool"].must_stop:
        raise typer.Exit(1)
