"""The replays that make a bill, and their results by tenant size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from keyturn_policies.bill.replay import Outcome, Policy, Terms, replay
from keyturn_policies.bill.trace import Trace
from keyturn_policies.sharing import ITEM_TOKENS

GROUPS = {"all": 1, "smallest_half": 2, "smallest_tenth": 10}

Entry = dict[str, Any]


def sweep(
    base: Terms, qs: Sequence[float], keeps: Mapping[str, float]
) -> Iterator[tuple[str, Terms]]:
    """The first q and retention get the policies' plain names. Others are named beside them."""
    policies: list[tuple[str, Policy, float]] = [("private", "private", 0)]
    if base.catalogue:
        policies.append(("catalogue", "catalogue", 0))
    policies += [("pool" if q == qs[0] else f"pool q={q}", "pool", q) for q in dict.fromkeys(qs)]
    policies.append(("share-all", "share-all", 0))
    for place, (label, keep) in enumerate(keeps.items()):
        for name, policy, q in policies:
            terms = replace(base, policy=policy, q=q, keep=keep)
            yield f"{name} keep={label}" if place else name, terms


def price(trace: Trace, terms: Terms, bytes_per_token: int, seeds: int = 1) -> Entry:
    """The figures are those of the terms' own seed. Further seeds add the pool's spread."""

    def memory(blocks: float) -> dict[str, float]:
        return {"blocks": round(blocks, 2), "bytes": round(blocks * ITEM_TOKENS * bytes_per_token)}

    outcome = replay(trace, terms)
    groups = {name: _part(trace, 0, parts) for name, parts in GROUPS.items()}
    held = {name: sum(outcome.held[group]) for name, group in groups.items()}
    held |= {"shared": outcome.shared, "peak": outcome.peak}
    entry: Entry = {name: outcome.rate(group) for name, group in groups.items()}
    entry["keep_seconds"] = terms.keep
    entry["memory"] = {name: memory(blocks) for name, blocks in held.items()}
    entry["by_tenth"] = [
        {"rate": outcome.rate(tenth), "most_requests": trace.sizes[trace.tenants[tenth][-1]]}
        | memory(sum(outcome.held[tenth]))
        for tenth in (_part(trace, place, 10) for place in range(10))
    ]
    if terms.policy == "pool":
        entry |= {"q": terms.q, "sponsors": outcome.sponsors}
        if seeds > 1:
            redrawn = (replace(terms, seed=terms.seed + step) for step in range(1, seeds))
            outcomes = [outcome, *(replay(trace, each) for each in redrawn)]
            entry["over_seeds"] = {name: _spread(outcomes, group) for name, group in groups.items()}
    return entry


def _part(trace: Trace, place: int, parts: int) -> slice:
    """Rounded down, but never empty."""
    start, stop = (len(trace.tenants) * edge // parts for edge in (place, place + 1))
    return slice(start, max(stop, start + 1))


def _spread(outcomes: Sequence[Outcome], tenants: slice) -> dict[str, float]:
    rates = [outcome.rate(tenants) for outcome in outcomes]
    return {"min": min(rates), "median": median(rates), "max": max(rates)}
