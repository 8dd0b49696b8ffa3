"""What all the live games share: their two worlds, and the line between a hit and a miss."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import median
from typing import NamedTuple, Protocol, Self

from keyturn_policies.probe.statistics import Curve

RECENT_PAIRS = 5
GAMES_A_PAIR = 5

Seen = dict[str, float]  # times in ms, by what was timed


class Track(Protocol):
    """Shows progress through some steps as they are taken."""

    def __call__[Step](self, steps: Sequence[Step], title: str, /) -> Iterable[Step]: ...


@dataclass(frozen=True)
class Times:
    """The medians, in ms, of what was seen of hits and of misses."""

    hit: float
    miss: float

    @classmethod
    def of(cls, games: Sequence[tuple[bool, Seen]], name: str) -> Self:
        """From whether each game had a hit, and what was seen in it."""
        hits, misses = (
            [seen[name] for hit, seen in games if hit == side] for side in (True, False)
        )
        return cls(median(hits), median(misses))

    def looks_like_hit(self, ms: float) -> bool:
        """A busy machine stretches all times alike, so the threshold is the geometric mean."""
        return ms < sqrt(self.hit * self.miss)

    def report(self) -> dict[str, object]:
        times = {"hit_ms": self.hit, "miss_ms": self.miss, "effect_ms": self.miss - self.hit}
        return {name: round(ms, 2) for name, ms in times.items()}


class Calibration:
    """Rehearsals, in which the adversary plays the target too. They go on between the games,
    since a machine's speed drifts, and each game is judged by the last few before it."""

    def __init__(self, rehearse: Callable[[bool], Seen]) -> None:
        self._rehearse, self._games = rehearse, 0
        self._recent = deque[tuple[bool, Seen]](maxlen=2 * RECENT_PAIRS)
        for _ in range(RECENT_PAIRS):
            self._rehearse_pair()

    @staticmethod
    def rehearsals(games: int) -> int:
        return 2 * (RECENT_PAIRS + games // GAMES_A_PAIR)

    def before_game(self) -> None:
        self._games += 1
        if self._games % GAMES_A_PAIR == 0:
            self._rehearse_pair()

    def times(self, name: str) -> Times:
        return Times.of(self._recent, name)

    def _rehearse_pair(self) -> None:
        # The miss first, so that the hit finds its prompt however small the cache.
        self._recent.extend((hit, self._rehearse(hit)) for hit in (False, True))


class Outcome(NamedTuple):
    curve: Curve
    details: dict[str, object]


def worlds(games: int) -> list[bool]:
    """As many of each, shuffled, so that no drift in the machine's speed favours one."""
    return shuffled(game % 2 == 0 for game in range(games))


def shuffled[Step](steps: Iterable[Step]) -> list[Step]:
    listed = list(steps)
    return random.sample(listed, len(listed))
