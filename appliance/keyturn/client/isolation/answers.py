"""What came back, and how far apart two answers are."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from keyturn.errors import ApiError

LISTED = 20  # tokens at each position, the most that the API gives
COMPARED = 5
NEAR_TIE = 0.5


class Candidate(NamedTuple):
    token: str
    logprob: float


@dataclass(frozen=True)
class Position:
    chosen: str
    candidates: Sequence[Candidate]

    def ranked(self) -> dict[tuple[str, int], float]:
        """Likeliest first. Parts of characters all have one name, so rank tells them apart."""
        seen, ranked = Counter[str](), {}
        for token, logprob in sorted(self.candidates, key=lambda each: -each.logprob):
            ranked[token, seen[token]] = logprob
            seen[token] += 1
        return ranked

    @property
    def ambiguous(self) -> bool:
        """Whether rounding could choose another token of the same name, and so diverge unseen."""
        ranked = self.ranked()
        return ranked.get((self.chosen, 1), -math.inf) > max(ranked.values()) - NEAR_TIE


@dataclass(frozen=True)
class Answer:
    text: str = ""
    positions: Sequence[Position] = ()
    cached_tokens: int = 0
    error: ApiError | None = None

    @property
    def refused(self) -> bool:
        return self.error is not None and self.error.status < 500

    @property
    def flaw(self) -> str | None:
        """Why it cannot be compared."""
        if self.error:
            return f"got an error: {self.error}"
        if not (self.positions and all(each.candidates for each in self.positions)):
            return "got no log-probabilities"
        return "got log-probabilities that are NaN" if self.garbled else None

    @property
    def garbled(self) -> bool:
        values = (value for each in self.positions for _, value in each.candidates)
        return not all(map(math.isfinite, values))


def gap(one: Answer, other: Answer) -> float:
    """In nats, at the position where they differ most. Neither may have a flaw.

    Once they have chosen different tokens, the rest follows from different texts and is left out.
    """
    widest = 0.0
    for here, there in zip(one.positions, other.positions, strict=False):
        widest = max(widest, _shift(here, there), _shift(there, here))
        if here.chosen != there.chosen or here.ambiguous or there.ambiguous:
            break
    return widest


def _shift(here: Position, there: Position) -> float:
    """How far the likeliest tokens have moved, on average. An unlisted one is at most the last."""
    theirs = there.ranked()
    last = min(theirs.values())
    return fmean(
        abs(logprob - theirs[token]) if token in theirs else max(logprob - last, 0)
        for token, logprob in list(here.ranked().items())[:COMPARED]
    )
