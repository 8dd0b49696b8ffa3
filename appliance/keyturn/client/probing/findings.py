"""What a run of the guessing game has to show, whether it was simulated or live."""

from collections.abc import Mapping
from typing import NamedTuple

from keyturn_policies.probe.statistics import Curve

STOP = "keyturn operator sharing stop"


class Findings(NamedTuple):
    curves: Mapping[str, Curve]
    details: Mapping[str, dict[str, object]]  # more fields for a curve's JSON
    notes: str
    verdict: str
    failed: bool


def stop_pooling(culprit: str, curve: Curve) -> str:
    return (
        f"Stop pooling: at {curve.probes_needed:,} probes, {culprit} leaks more than "
        f"q = {curve.q:g}. Run `{STOP}`."
    )
