"""The policies that the game is played against. All are the one class, or a small change to it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from keyturn_attestation.claims import Sharing
from keyturn_policies.sharing import Level, Member, PoolRules, Served, SharingPolicy

# A small pool only helps the adversary, who floods it in fewer probes.
RULES = PoolRules(budget=8, per_sponsor=2)


class NoisyThreshold(SharingPolicy[int]):
    """Each item needs a secret number of senders, drawn anew at each lease and each restart.

    One draw gives an advantage of only 1 / SPREAD, so it is the redraws that make it fall.
    """

    SPREAD = 50

    def __init__(self, rules: PoolRules, random: Random) -> None:
        super().__init__(rules)
        self._thresholds = defaultdict[int, int](
            lambda: rules.floor + random.randrange(self.SPREAD)
        )
        self._redraw_at = 0.0

    def serve(self, member: Member, items: Sequence[int], eligible: int, now: float) -> Served[int]:
        if now >= self._redraw_at:
            self._thresholds.clear()
            self._redraw_at = now + self.rules.lease
        self.expire(now)
        # Everybody counts here, so a hit that renewed its lease would give its sender away at once.
        return super().serve(member, items, 0 if items[-1] in self._leases else eligible, now)

    def _has_support(self, item: int) -> bool:
        return self._support[item] >= self._thresholds[item]


@dataclass(frozen=True)
class Contender:
    """The adversary knows all of this. It knows neither the target's seed nor any draw."""

    q: float
    rules: PoolRules = RULES
    boot: Callable[[PoolRules, Random], SharingPolicy[int]] = lambda rules, _: SharingPolicy(rules)
    target_level: Level = "pool"
    coin_per_boot: bool = False

    def enrol(self, name: str, seed: bytes, level: Level = "pool") -> Member:
        sharing = Sharing(pool_q=self.q)
        return Member.of(name, seed, level, sharing, sharing)


def positive_controls(q: float) -> dict[str, Contender]:
    """These must fall, or the game proves nothing. At q = 1 everybody counts."""
    return {
        "share-all": Contender(1, replace(RULES, floor=1)),
        "threshold": Contender(1, replace(RULES, floor=5)),
        "noisy-threshold": Contender(1, boot=NoisyThreshold),
        "coin-per-boot": Contender(q, coin_per_boot=True),
    }


def contenders(q: float) -> dict[str, Contender]:
    private = Contender(q, target_level="private")
    return {"pool": Contender(q), "private": private} | positive_controls(q)
