import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.bill import Seed
from keyturn.cli.common import Json, progress, show
from keyturn.errors import InputError

if TYPE_CHECKING:
    from keyturn.client.probing.findings import Findings
    from keyturn_policies.probe.statistics import Curve

LEAST_Q = 0.0001  # grinding one sponsor's seed takes 1 / q tries


def probe(
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Play against your own appliance, by real times. Needs operator.key.",
        ),
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --url: the release policy.")
    ] = None,
    q: Annotated[
        float | None,
        typer.Option("--q", metavar="Q", help="The chance of being a sponsor. Default: 0.02."),
    ] = None,
    seed: Seed = 0,
    games: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=2,
            max=10**7,
            help="Games against the pool. Fewer go past 10 probes, and a control gets a tenth. "
            "Default: 20,000, or with --url 300.",
        ),
    ] = None,
    probes: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=10**8,
            help="The adversary's requests in the longest game. A control's end at 2,000. "
            "Default: 1,000,000, or with --url 2.",
        ),
    ] = None,
    items: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=1024,
            help="With --url: the most items, of 128 tokens, in a prompt. Default: 4.",
        ),
    ] = None,
    channel_games: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=10**5,
            help="With --url: games for each channel that the bound leaves out; 0 skips them. "
            "Default: 60.",
        ),
    ] = None,
    fill: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=2,
            max=10**4,
            help="With --url: the most prompts that each game of the occupancy channel may send "
            "to fill the device's cache. Default: 16.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the curves: .svg, .png or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Play the guessing game: can other tenants tell whether a target sent an item?

    Exits with 1 if the pool fails the stop rule, or a run with --url shows nothing. The controls
    are meant to fall.
    """
    from keyturn.plots import check_can_plot
    from keyturn_policies.sharing import DEFAULT_Q

    if plot:
        check_can_plot(plot)
    live = {"items": items, "channel_games": channel_games, "fill": fill}
    if url is None:
        if any(value is not None for value in (policy, *live.values())):
            raise InputError("--policy, --items, --channel-games and --fill go with --url")
        q = DEFAULT_Q if q is None else q
        findings = _simulate(q, seed, games or 20_000, probes or 10**6)
    elif policy is None or q is not None or seed:
        raise InputError("--url needs --policy, and takes no --seed or --q: the statement gives q")
    else:
        findings = _play_live(url, policy, live | {"games": games, "probes": probes})
    _present(findings, plot, as_json)


def _play_live(url: str, policy: Path, given: Mapping[str, int | None]) -> Findings:
    from keyturn.client.probing import report
    from keyturn.client.probing.crowd import Crowd, signals_as_ctrl_c
    from keyturn.client.probing.run import Sizes, run
    from keyturn.client.probing.stopwatch import Stopwatch

    sizes = Sizes(**{name: size for name, size in given.items() if size is not None})
    with signals_as_ctrl_c(), Crowd(url, policy) as crowd:
        typer.echo(report.notice(sizes), err=True)
        outcomes = run(crowd, Stopwatch(crowd.http, crowd.statement.model_name), sizes, _track)
    return report.findings(outcomes)


def _track[Step](steps: Sequence[Step], title: str) -> Iterator[Step]:
    # This bar draws between steps. One with a thread of its own would disturb the timing.
    with typer.progressbar(steps, label=title, file=sys.stderr, show_pos=True) as bar:
        yield from bar


def _simulate(q: float, seed: int, games: int, probes: int) -> Findings:
    from random import Random

    from keyturn import curves as views
    from keyturn.client.probing.findings import Findings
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
    pool = curves["pool"]
    effort = (
        "A probe is one request from the adversary. Games against the pool, and how many probes "
        f"they ran to:\n{views.effort(pool)}."
    )
    return Findings(curves, {}, effort, _verdict(pool, standing), failed=pool.must_stop)


def _verdict(pool: Curve, standing: list[str]) -> str:
    from keyturn.client.probing.findings import STOP, stop_pooling

    if pool.must_stop:
        return stop_pooling("the pool", pool)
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


def _present(findings: Findings, plot: Path | None, as_json: bool) -> None:
    from keyturn import curves as views

    curves, details, notes, verdict, failed = findings
    if plot:
        views.plot(curves, plot)
    reports = {name: curve.report() | details.get(name, {}) for name, curve in curves.items()}
    show(reports, as_json, f"{views.table(curves)}\n\n{notes}\n\n{verdict}")
    if as_json:
        typer.echo(verdict, err=True)
    if failed:
        raise typer.Exit(1)
