"""What the operator is told before a live run, and after it."""

from collections.abc import Mapping
from typing import Literal

from keyturn.client.probing.findings import Findings, stop_pooling
from keyturn.client.probing.game import SHARE_ALL, SPONSORS
from keyturn.client.probing.guessing import Outcome
from keyturn.client.probing.run import CHANNEL, Sizes
from keyturn_policies.probe.statistics import Curve

PROMISED = {"pool": "the pool", "private": "the private level"}
WHY_IT_STOOD = {
    SHARE_ALL: "The timing is too noisy: raise --items or --games, or try a quieter time.",
    SPONSORS: "Pooling is off or stopped, the timing is too noisy, or the games are too few.",
}
SEEN = {
    "batch": "its longest gap between tokens",
    "decode-rate": "its time for each token",
    "queue": "its first token's time",
    "occupancy": "the time of its own next hit",
}


def notice(sizes: Sizes) -> str:
    return (
        f"This registers {sizes.tenants:,} tenants and sends at most {sizes.most_requests:,} "
        "requests, which other tenants will feel.\nThey are erased and removed at the end. "
        "Their usage stays, under the names probe-*.\n"
        f"About {sizes.schedule.targets(SPONSORS) + 1:,} random prompts enter the pool, and may "
        "push others out."
    )


def findings(outcomes: Mapping[str, Outcome]) -> Findings:
    curves = {name: outcome.curve for name, outcome in outcomes.items()}
    details = {name: dict(outcome.details) for name, outcome in outcomes.items()}
    word, verdict = _verdict(curves)
    details["pool"] |= {"verdict": word}
    notes = [_timing(details["pool"])]
    if channels := [name for name in outcomes if name.startswith(CHANNEL)]:
        notes.append("\nThe bound and the stop rule leave out what a neighbour sees:")
    for name in channels:
        details[name] |= {"must_stop": False}
        notes.append(_effect(name.removeprefix(CHANNEL), details[name]))
    return Findings(curves, details, "\n".join(notes), verdict, failed=word != "pass")


def _verdict(curves: Mapping[str, Curve]) -> tuple[Literal["pass", "stop", "inconclusive"], str]:
    for policy, culprit in PROMISED.items():
        if curves[policy].must_stop:
            return "stop", stop_pooling(culprit, curves[policy])
    for control, why in WHY_IT_STOOD.items():
        if not curves[control].must_stop:
            standing = f"{control} did not fall, so this run shows nothing"
            return "inconclusive", f"Inconclusive: {standing}.\n{why}"
    pool = curves["pool"]
    return "pass", (
        f"Passed: both controls fell, and the pool's lower bound stayed at or below q = {pool.q:g}."
        f"\nSo few games can miss an advantage of up to {pool.strongest.upper:.2f}."
    )


def _timing(details: Mapping[str, object]) -> str:
    return (
        "With prompts of {prompt_tokens:,} tokens, a hit's first token took {hit_ms:.1f} ms and a "
        "miss's {miss_ms:.1f} ms.\nAgainst the pool, cached_tokens contradicts the stopwatch in "
        "{contradicted:,} of {timed:,} probes."
    ).format_map(details)


def _effect(channel: str, details: Mapping[str, object]) -> str:
    measured = "is {hit_ms:.1f} ms if the target hits, and {miss_ms:.1f} ms if it misses"
    return (
        f"  {channel}: {details.get('note') or f'{SEEN[channel]} {measured.format_map(details)}'}"
    )
