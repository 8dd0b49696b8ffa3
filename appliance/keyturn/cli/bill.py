import sys
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer

from keyturn.cli.common import Json, group, progress, seconds, show
from keyturn.errors import InputError

MOONLIGHT_BYTES_PER_TOKEN = 31_104

Seed = Annotated[int, typer.Option(metavar="N", min=0, help="The same seed gives the same draws.")]

convert = group("Print a public or synthetic trace in the format that `bill` reads.")


def _time(description: str) -> Any:
    return typer.Option(metavar="TIME", help=description)


def _count(description: str, least: int = 0, most: int = 10**12) -> Any:
    return typer.Option(metavar="N", min=least, max=most, help=description)


def bill(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE", help="JSON Lines of time, tenant, blocks and eligible; may be .gz."
        ),
    ],
    q: Annotated[
        list[float] | None,
        typer.Option(
            "--q", metavar="Q", help="The chance of being a sponsor. Default: 0.02. Repeatable."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None, _time("How long an unused own block stays. Default: 7d. Repeatable.")
    ] = None,
    seed: Seed = 0,
    seeds: Annotated[int, _count("Give the pool's spread over this many seeds.", 1, 1000)] = 1,
    lease: Annotated[str, _time("How long the pool keeps what no sponsor sends.")] = "7d",
    reboot: Annotated[str | None, _time("Empty every cache this often.")] = None,
    warm_up: Annotated[str | None, _time("Replay the start without counting it.")] = None,
    parking_mib: Annotated[int | None, _count("The budget of all own caches together.")] = None,
    tenant_mib: Annotated[int | None, _count("The cap on one tenant's own cache.")] = None,
    pool_mib: Annotated[int | None, _count("The pool's budget.")] = None,
    sponsor_tokens: Annotated[int | None, _count("The cap on one sponsor's entries.")] = None,
    catalogue_tokens: Annotated[
        int, _count("Publish this much of the eligible text that most tenants send.")
    ] = 0,
    bytes_per_token: Annotated[
        int, _count("Of cache. The default is Moonlight 16B's, in bfloat16.", 1)
    ] = MOONLIGHT_BYTES_PER_TOKEN,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the bill: .svg, .png or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace under each policy, and report hit rate and memory by tenant size.

    Capacity is unlimited, and nothing reboots, unless an option says otherwise.
    """
    from keyturn.plots import check_can_plot
    from keyturn.traces import jsonl, views
    from keyturn_policies.bill.replay import Terms
    from keyturn_policies.bill.report import price, sweep
    from keyturn_policies.bill.trace import Trace
    from keyturn_policies.sharing import DEFAULT_Q, ITEM_TOKENS, PoolRules

    def blocks(mib: int | None) -> float:
        return inf if mib is None else (mib << 20) // (ITEM_TOKENS * bytes_per_token)

    qs, keeps = q or [DEFAULT_Q], {each: seconds(each) for each in keep or ["7d"]}
    if not all(0 <= each <= 1 for each in qs):
        raise InputError("--q is a chance, from 0 to 1")
    per_sponsor = inf if sponsor_tokens is None else sponsor_tokens // ITEM_TOKENS
    terms = Terms(
        seed=seed,
        parking=blocks(parking_mib),
        per_tenant=blocks(tenant_mib),
        pool=PoolRules(blocks(pool_mib), per_sponsor, lease=seconds(lease)),
        catalogue=catalogue_tokens // ITEM_TOKENS,
        reboot=inf if reboot is None else seconds(reboot),
        warm_up=0 if warm_up is None else seconds(warm_up),
    )
    if plot:
        check_can_plot(plot)

    with progress(f"Reading {path.name}"):
        trace = Trace(jsonl.read(path))
    if not trace.after(terms.warm_up):
        raise InputError(f"--warm-up {warm_up} is longer than the trace")
    entries = {}
    for name, each in sweep(terms, qs, keeps):
        with progress(f"Replaying {name}"):
            entries[name] = price(trace, each, bytes_per_token, seeds)
    heading = f"Requests: {len(trace.requests):,}. Tenants: {len(trace.tenants):,}."
    if plot:
        views.plot(entries, plot)
    show(entries, as_json, f"{heading}\n\n{views.table(entries)}")


@convert.command()
def ragpulse(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="0_trace.jsonl and its tables.")],
    passages: Annotated[
        bool, typer.Option("--passages", help="Retrieved passages are eligible too.")
    ] = False,
) -> None:
    """RAGPulse, with conversations as tenants and the system prompt eligible."""
    from keyturn.traces import jsonl, ragpulse

    jsonl.write(ragpulse.convert(folder, passages), sys.stdout)


@convert.command()
def mooncake(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="One of Mooncake's traces.")],
    shares: Annotated[
        Path,
        typer.Option(metavar="FILE", help="ServeGen's clients: a CSV of model, client, share."),
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="Whose clients to use.")] = "m-large",
    eligible: Annotated[int, _count("How many leading blocks may be pooled.")] = 4,
    seed: Seed = 0,
) -> None:
    """Mooncake, with conversations dealt to tenants by their shares."""
    from keyturn.traces import jsonl, mooncake

    clients = mooncake.read_shares(shares, model)
    jsonl.write(mooncake.convert(path, clients, eligible, seed), sys.stdout)


@convert.command()
def synthetic(
    tenants: Annotated[int, _count("The median one sends a request a day.", 1, 10**6)] = 20_000,
    days: Annotated[int, _count("The trace's length.", 1, 3650)] = 14,
    seed: Seed = 0,
) -> None:
    """Tenants with log-normal rates, of whom 70% use one of 2,000 templates."""
    from keyturn.traces import jsonl, synthetic

    jsonl.write(synthetic.generate(tenants, days, seed), sys.stdout)
