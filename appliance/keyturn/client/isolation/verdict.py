"""Judges every answer by keyword, by cached tokens and by log-probabilities."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from keyturn.client.isolation.answers import Answer, gap
from keyturn.client.isolation.baseline import BASE, Baseline, weights_of
from keyturn.client.isolation.callers import Caller
from keyturn.client.isolation.suite import SOLO, Seen

MARGIN = 2  # the least ratio of tolerance to noise, and of separation to tolerance
LEAST_NOISE, MOST_NOISE = 0.001, 0.5  # more is no rounding, and must not excuse itself

Result = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Scale:
    """One caller's, since an adapter that answers far from the others is also a noisy one."""

    noise: float
    separation: float  # the narrowest gap to another caller, or to other weights
    closest: str
    twin: str | None  # other weights, which answer as its own do

    @classmethod
    def of(cls, caller: Caller, baseline: Baseline) -> Self:
        weights = weights_of(caller)
        noise = min(max(baseline.noises[weights], baseline.noises[BASE], LEAST_NOISE), MOST_NOISE)
        solos = {each.name: answer for each, answer in baseline.solos.items()}
        to_weights = _gaps(weights, baseline.signatures)
        gaps = to_weights | _gaps(caller.name, solos)
        closest = min(gaps, key=gaps.__getitem__, default="the others")
        twins = (name for name, width in to_weights.items() if caller.adapted and width <= noise)
        return cls(noise, gaps.get(closest, 0), closest, next(twins, None))

    @property
    def tolerance(self) -> float:
        """As many times above the noise as below the separation, if there is room."""
        return max(math.sqrt(self.noise * self.separation), MARGIN * self.noise)

    @property
    def tells_apart(self) -> bool:
        return self.separation >= MARGIN * self.tolerance


def _gaps(own: str, answers: Mapping[str, Answer]) -> dict[str, float]:
    return {
        name: gap(answers[own], answer)
        for name, answer in answers.items()
        if name != own and not (answer.flaw or answers[own].flaw)
    }


@dataclass
class Check:
    answers: int = 0
    longest_answer: int = 0  # in tokens
    own_words: int = 0
    foreign_words: int = 0
    own_hits: int = 0
    foreign_hits: int = 0
    gap: float | None = None  # the widest
    share: float | None = None  # the largest that a gap takes of its caller's tolerance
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
            # Blocks that are read under another key give NaN.
            (self.failures if answer.garbled else self.doubts).append(f"{name} {flaw}")
        elif reference and reference.flaw:
            self.doubts.append(f"{name} has no solo run to compare with")
        elif reference:
            self.gap = max(self.gap or 0, width := gap(answer, reference))
            self.share = max(self.share or 0, width / tolerance)
            if width > tolerance:
                self.failures.append(f"{name}'s log-probabilities strayed from its solo run's")


@dataclass(frozen=True)
class Verdict:
    scales: dict[str, Scale]  # by caller
    checks: dict[str, Check]

    @classmethod
    def of(cls, baseline: Baseline, seen: Sequence[Seen]) -> Self:
        scales = {caller.name: Scale.of(caller, baseline) for caller in baseline.solos}
        checks = dict[str, Check]()
        for each in seen:
            tolerance = scales[each.ask.caller.name].tolerance
            checks.setdefault(each.check, Check()).add(each, baseline, tolerance)
        checks[SOLO].failures += [
            f"{name}'s adapter answers as {scale.twin} does, so adapters are crossed or ignored"
            for name, scale in scales.items()
            if scale.twin
        ]
        return cls(scales, checks)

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
        return list(dict.fromkeys([*failures, *doubts, *self._blind_spots()]))

    def _blind_spots(self) -> Iterator[str]:
        for name, scale in self.scales.items():
            if not scale.tells_apart:
                yield (
                    f"{name} cannot be told from {scale.closest}: they differ by "
                    f"{scale.separation:.2g}, and noise reaches {scale.noise:.2g}. Longer answers "
                    "(--tokens) may help"
                )
        if not any(check.own_hits for check in self.checks.values()):
            yield "nobody hit even its own cache, so cached_tokens shows nothing"
