"""From counts of guessing games to an advantage, its exact bounds, and the stop rule's verdict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import exp, lgamma, log, log1p
from typing import Self

CONFIDENCE = 0.99
STOP_RULE_PROBES = 10**6


@dataclass(frozen=True)
class Tally:
    """Games in which the target sent the item or withheld it, and how often the guess was yes."""

    sent: int = 0
    yes_when_sent: int = 0
    withheld: int = 0
    yes_when_withheld: int = 0

    def after(self, *, sent: bool, yes: bool) -> Tally:
        """With one more game."""
        return Tally(
            self.sent + sent,
            self.yes_when_sent + (yes and sent),
            self.withheld + (not sent),
            self.yes_when_withheld + (yes and not sent),
        )


@dataclass(frozen=True)
class Point:
    """The advantage is P(yes | sent) - P(yes | withheld), or 0 if that is less."""

    probes: int
    games: int
    advantage: float
    lower: float
    upper: float

    @classmethod
    def of(cls, probes: int, tally: Tally, risk: float) -> Self:
        """Each bound is wrong with a chance of at most `risk`, half of it for either rate."""
        true, true_lower, true_upper = rate(tally.yes_when_sent, tally.sent, risk / 2)
        false, false_lower, false_upper = rate(tally.yes_when_withheld, tally.withheld, risk / 2)
        gaps = true - false, true_lower - false_upper, true_upper - false_lower
        return cls(probes, tally.sent + tally.withheld, *(max(0.0, gap) for gap in gaps))


@dataclass(frozen=True)
class Curve:
    """Advantage against the number of probes, judged against the bound q."""

    q: float
    points: tuple[Point, ...]

    @classmethod
    def of(cls, tallies: Mapping[int, Tally], q: float) -> Self:
        """All lower bounds hold together with 99% confidence, and so do all upper bounds.

        The numbers of probes and of games must be chosen before play. A game may count at
        several numbers of probes, since the risk is split by the union bound.
        """
        risk = (1 - CONFIDENCE) / len(tallies)
        return cls(q, tuple(Point.of(n, tallies[n], risk) for n in sorted(tallies)))

    @property
    def strongest(self) -> Point:
        """Where most is proven; among equals, where most games were played, then most probes."""
        return max(self.points, key=lambda point: (point.lower, point.games, point.probes))

    @property
    def probes_needed(self) -> int | None:
        return next((point.probes for point in self.points if point.lower > self.q), None)

    @property
    def must_stop(self) -> bool:
        return self.probes_needed is not None and self.probes_needed <= STOP_RULE_PROBES

    @property
    def decisive_up_to(self) -> int | None:
        """The most probes with enough games to show a leak, had every guess been right."""

        def flawless(point: Point) -> Tally:
            return Tally(point.games // 2, point.games // 2, point.games // 2, 0)

        best = Curve.of({point.probes: flawless(point) for point in self.points}, self.q)
        return max((point.probes for point in best.points if point.lower > self.q), default=None)

    def report(self) -> dict[str, object]:
        return asdict(self.strongest) | {
            "probes_needed": self.probes_needed,
            "must_stop": self.must_stop,
            "decisive_up_to": self.decisive_up_to,
            "q": self.q,
            "confidence": CONFIDENCE,
            "curve": [asdict(point) for point in self.points],
        }


def rate(count: int, trials: int, risk: float) -> tuple[float, float, float]:
    """The rate seen, and Clopper and Pearson's lower and upper bound, each with that risk."""
    seen = count / trials if trials else 0.0
    return seen, _least_rate(count, trials, risk), 1 - _least_rate(trials - count, trials, risk)


def _least_rate(count: int, trials: int, risk: float) -> float:
    if not count:
        return 0.0
    low, high = 0.0, count / trials
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if _at_least(count, trials, middle) < risk else (low, middle)
    return low


def _at_least(count: int, trials: int, chance: float) -> float:
    """The binomial tail, for a count above the mean, where the terms only shrink."""
    ways = lgamma(trials + 1) - lgamma(count + 1) - lgamma(trials - count + 1)
    term = exp(ways + count * log(chance) + (trials - count) * log1p(-chance))
    total = 0.0
    while term > total * 1e-15:
        total += term
        term *= (trials - count) / (count + 1) * chance / (1 - chance)
        count += 1
    return total
