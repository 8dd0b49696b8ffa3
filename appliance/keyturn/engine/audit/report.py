"""What the methods recovered, beside what guessing would, and whether that passes."""

from dataclasses import dataclass
from math import exp, lgamma, log, log1p
from typing import Any

from keyturn.columns import aligned

MODES = ("off", "rotated", "sealed")
CONTROL_FLOOR = 0.95
FALSE_ALARM = 1e-6  # how often a perfectly sealed cache may fail a whole audit


@dataclass(frozen=True)
class Report:
    tokens: int
    candidates: int
    recovered: dict[str, dict[str, dict[str, float]]]  # shares, by mode, cache type and method

    @property
    def chance_limit(self) -> float:
        """Tokens are drawn uniformly and independently, so any blind guesser's hits are binomial.

        The methods' guesses are related, which the union bound over all of them allows for.
        """
        tries = sum(map(len, self.recovered["sealed"].values()))
        n, p, tail = self.tokens, 1 / self.candidates, 0.0
        for hits in range(n, 0, -1):
            log_ways = lgamma(n + 1) - lgamma(hits + 1) - lgamma(n - hits + 1)
            tail += exp(log_ways + hits * log(p) + (n - hits) * log1p(-p))
            if tail * tries > FALSE_ALARM:
                return hits / n
        return 0.0

    def best(self, mode: str) -> dict[str, float]:
        """By cache type, the share of its best method."""
        return {dtype: max(shares.values()) for dtype, shares in self.recovered[mode].items()}

    def failures(self) -> list[str]:
        limit = self.chance_limit
        leaks = [
            f"the sealed {dtype} cache gave back {share:.1%} of the prompt, "
            f"and chance explains at most {limit:.1%}"
            for dtype, share in self.best("sealed").items()
            if share > limit
        ]
        return leaks + [
            f"the audit is too weak to vouch for this model: it recovered {share:.1%} from the "
            f"{dtype} cache in mode {mode}, and needs {CONTROL_FLOOR:.0%} and more than chance"
            for mode in ("off", "rotated")
            for dtype, share in self.best(mode).items()
            if share < CONTROL_FLOOR or share <= limit
        ]

    def document(self) -> dict[str, Any]:
        """A mode's figure is that of the cache type which does its claim the least credit."""
        chance = {"expected": 1 / self.candidates, "limit": self.chance_limit}
        return {
            mode: {
                "tokens_recovered": (max if mode == "sealed" else min)(self.best(mode).values()),
                "tokens": self.tokens,
                "chance": chance,
                "types": {
                    dtype: {"tokens_recovered": share, "methods": self.recovered[mode][dtype]}
                    for dtype, share in self.best(mode).items()
                },
            }
            for mode in MODES
        }

    def table(self) -> str:
        rows = [
            [mode, dtype, *(f"{share:.1%}" for share in shares.values())]
            for mode in MODES
            for dtype, shares in self.recovered[mode].items()
        ]
        mode, dtype, *_ = rows[0]
        names = (name.replace("_", " ") for name in self.recovered[mode][dtype])
        return aligned([["mode", "cache", *names], *rows], left=(0, 1)) + (
            f"\n\nShares of {self.tokens:,} tokens, each one of {self.candidates:,}. "
            f"Chance explains up to {self.chance_limit:.1%}."
        )
