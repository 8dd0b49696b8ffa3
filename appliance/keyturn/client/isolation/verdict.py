"""Judges every answer by keyword, by cached tokens and by log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from operator import itemgetter
from typing import Literal, Self

from keyturn.client.isolation.answers import gap
from keyturn.client.isolation.baseline import LEAST_NOISE, Baseline
from keyturn.client.isolation.suite import Seen

MARGIN = 2  # the least ratio of tolerance to noise, and of separation to tolerance

Result = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Scale:
    noise: float  # the widest gap between a caller's own runs
    separation: float  # the narrowest between two callers', or two sets of weights
    closest: str

    @classmethod
    def of(cls, baseline: Baseline) -> Self:
        solos = {caller.name: answer for caller, answer in baseline.solos.items()}
        gaps = [
            (gap(answers[one], answers[other]), f"{one} and {other}")
            for answers in (baseline.signatures, solos)
            for one, other in combinations(answers, 2)
            if not (answers[one].flaw or answers[other].flaw)
        ]
        return cls(baseline.noise, *min(gaps, key=itemgetter(0), default=(0.0, "the tenants")))

    @property
    def tolerance(self) -> float:
        """As many times above the noise as below the separation, if there is room."""
        noise = max(self.noise, LEAST_NOISE)
        return max(math.sqrt(noise * self.separation), MARGIN * noise)

    @property
    def tells_apart(self) -> bool:
        return self.separation >= MARGIN * self.tolerance


@dataclass
class Check:
    answers: int = 0
    longest_answer: int = 0  # in tokens
    own_words: int = 0
    foreign_words: int = 0
    own_hits: int = 0
    foreign_hits: int = 0
    gap: float | None = None  # the widest
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def add(self, seen: Seen, baseline: Baseline, tolerance: float) -> None:
        _, ask, answer, reference = seen
        name, text = ask.caller.name, answer.text.lower()
        self.answers += 1
        self.longest_answer = max(self.longest_answer, len(answer.positions))
        self.own_words += ask.caller.secret in text

        for other in baseline.solos:
            if other.name != name and other.secret in text:
                self.foreign_words += 1
                self.failures.append(f"{name} was told the secret word of {other.name}")
        if answer.cached_tokens and ask.repeated:
            self.own_hits += 1
        elif answer.cached_tokens:
            self.foreign_hits += 1
            self.failures.append(f"{name} hit cached tokens that it had not sent")
        if flaw := answer.flaw:
            self.doubts.append(f"{name} {flaw}")
        elif reference and reference.flaw:
            self.doubts.append(f"{name} has no solo run to compare with")
        elif reference:
            self.gap = max(self.gap or 0, width := gap(answer, reference))
            if width > tolerance:
                self.failures.append(f"{name}'s log-probabilities strayed from its solo run's")


@dataclass(frozen=True)
class Verdict:
    scale: Scale
    checks: dict[str, Check]

    @classmethod
    def of(cls, baseline: Baseline, seen: Sequence[Seen]) -> Self:
        scale, checks = Scale.of(baseline), dict[str, Check]()
        for each in seen:
            checks.setdefault(each.check, Check()).add(each, baseline, scale.tolerance)
        return cls(scale, checks)

    @property
    def result(self) -> Result:
        results = [self.result_of(check) for check in self.checks.values()]
        return max(results, key=["pass", "inconclusive", "fail"].index, default="inconclusive")

    def result_of(self, check: Check) -> Result:
        if check.failures:
            return "fail"
        return "inconclusive" if check.doubts or any(self._blind_spots()) else "pass"

    @property
    def reasons(self) -> list[str]:
        checks = self.checks.items()
        failures = [f"{name}: {reason}" for name, check in checks for reason in check.failures]
        doubts = [f"{name}: {reason}" for name, check in checks for reason in check.doubts]
        return list(dict.fromkeys([*self._blind_spots(), *failures, *doubts]))

    def _blind_spots(self) -> Iterator[str]:
        scale = self.scale
        if not scale.tells_apart:
            yield (
                f"{scale.closest} cannot be told apart: they differ by {scale.separation:.2g}, "
                f"and noise reaches {scale.noise:.2g}. Adapters may be crossed or ignored, or "
                "the answers too short (see --tokens)"
            )
        if not any(check.own_hits for check in self.checks.values()):
            yield "nobody hit even its own cache, so cached_tokens shows nothing"
