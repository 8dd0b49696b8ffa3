"""What all the live games share: their two worlds, and the line between a hit and a miss."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import median
from typing import NamedTuple, Protocol, Self, TypeVar

from keyturn_policies.probe.statistics import Curve

REHEARSALS = 20  # games in which the adversary plays the target too, to place its threshold

Step = TypeVar("Step")


class Track(Protocol):
    """Shows progress through some steps as they are taken."""

    def __call__(self, steps: Sequence[Step], title: str, /) -> Iterable[Step]: ...


@dataclass(frozen=True)
class Times:
    """The medians, in ms, of what was seen of hits and of misses."""

    hit: float
    miss: float

    @classmethod
    def of(cls, seen: Sequence[tuple[bool, float]]) -> Self:
        """From pairs of whether it was a hit, and the time."""
        return cls(*(median(ms for hit, ms in seen if hit == world) for world in (True, False)))

    def looks_like_hit(self, ms: float) -> bool:
        """A busy machine stretches all times alike, so the threshold is the geometric mean."""
        return ms < sqrt(self.hit * self.miss)

    def report(self) -> dict[str, object]:
        times = {"hit_ms": self.hit, "miss_ms": self.miss, "effect_ms": self.miss - self.hit}
        return {name: round(ms, 2) for name, ms in times.items()}


class Outcome(NamedTuple):
    curve: Curve
    details: dict[str, object]


def worlds(games: int) -> list[bool]:
    """As many of each, shuffled, so that no drift in the machine's speed favours one."""
    return shuffled(game % 2 == 0 for game in range(games))


def shuffled(steps: Iterable[Step]) -> list[Step]:
    listed = list(steps)
    return random.sample(listed, len(listed))
