"""Did the target send this system prompt? The adversary decides by first-token times alone."""

from collections import Counter
from dataclasses import astuple, dataclass, replace
from statistics import median
from typing import NamedTuple

from keyturn.client.probing.crowd import Crowd, Guest
from keyturn.client.probing.guessing import Calibration, Outcome, Times, Track, shuffled, worlds
from keyturn.client.probing.prompts import Prompts, Target
from keyturn.client.probing.stopwatch import Answer, Stopwatch
from keyturn_policies.probe.statistics import Curve, Tally
from keyturn_policies.sharing import ITEM_TOKENS, Level, PoolRules

SHARE_ALL, SPONSORS = "share-all", "pool-sponsor"  # the controls
FIRST_TOKEN = "first token"
PLANTERS = PoolRules.floor - 1  # so that the target's vote is the one that admits
# A target with a sponsor's seed leaks in every game or in none, so a few games tell which.
MAX_SPONSOR_GAMES = 60


class Kind(NamedTuple):
    level: Level
    sponsor: bool


# A private target gets a sponsor's seed: the level must hold whichever way the coin falls.
TARGETS = {
    "pool": Kind("pool", sponsor=False),
    SPONSORS: Kind("pool", sponsor=True),
    "private": Kind("private", sponsor=True),
}


class Played(NamedTuple):
    sent: bool
    probes: list[Answer]
    threshold: Times


@dataclass(frozen=True)
class Schedule:
    games: int
    probes: int

    @property
    def games_of(self) -> dict[str, int]:
        fewer = min(self.games, MAX_SPONSOR_GAMES)
        games = {policy: fewer if kind.sponsor else self.games for policy, kind in TARGETS.items()}
        return games | {SHARE_ALL: self.games}

    def targets(self, policy: str) -> int:
        """A target that sends nothing need not be registered."""
        return (self.games_of[policy] + 1) // 2

    @property
    def tenants(self) -> int:
        return PLANTERS + 1 + self.probes + sum(map(self.targets, TARGETS))

    @property
    def requests(self) -> int:
        planted = sum(self.games_of[policy] for policy in TARGETS) * (PLANTERS + self.probes)
        rehearsed = 1 + Calibration.rehearsals(sum(self.games_of.values()))
        return rehearsed + planted + self.games + sum(map(self.targets, self.games_of))


class Game:
    def __init__(self, crowd: Crowd, watch: Stopwatch, schedule: Schedule, most_items: int) -> None:
        self._crowd, self._watch, self._schedule = crowd, watch, schedule
        self._q = crowd.statement.sharing.pool_q
        self._sponsors = self._join(PLANTERS + 1, Kind("pool", sponsor=True))
        # They accept a q of 0, so they read the pool and never feed it. Each probes a prompt
        # once, since a second probe would find the first in its own cache.
        self._probers = crowd.join(schedule.probes, "pool", q=0)
        self.prompts = self._within_sponsor_cap(Prompts.fitted(watch, self._probers[0], most_items))
        stand_in = Target(watch, self.prompts, self._probers[0])
        self._calibration = Calibration(lambda hit: {FIRST_TOKEN: stand_in.request(hit)().ms})

    @property
    def times(self) -> Times:
        return self._calibration.times(FIRST_TOKEN)

    def play(self, track: Track) -> dict[str, Outcome]:
        schedule = self._schedule
        targets = {
            policy: self._join(schedule.targets(policy), TARGETS[policy])
            for policy in track(list(TARGETS), "registering targets")
        }
        # The controls are mixed in, so that they vouch for the timing all through the run.
        order = shuffled(
            (policy, sent) for policy, games in schedule.games_of.items() for sent in worlds(games)
        )
        played: dict[str, list[Played]] = {policy: [] for policy in schedule.games_of}
        for policy, sent in track(order, "policies"):
            self._calibration.before_game()
            if policy == SHARE_ALL:
                probes = self._in_one_partition(sent)
            else:
                probes = self._through_pool(targets[policy].pop() if sent else None)
            played[policy].append(Played(sent, probes, self.times))
        return {policy: self._judge(games) for policy, games in played.items()}

    def _through_pool(self, target: Guest | None) -> list[Answer]:
        prompt = self.prompts.fresh()
        for planter in self._sponsors[:PLANTERS]:
            self._watch.ask(planter, prompt)
        if target:
            self._watch.ask(target, prompt)
            self._watch.wait(self.times.miss)  # for the appliance to compute what it admits
        return [self._watch.ask(prober, prompt) for prober in self._probers]

    def _in_one_partition(self, sent: bool) -> list[Answer]:
        """What sharing everything means. A second probe would only find the first."""
        prompt, both = self.prompts.fresh(), self._probers[0]
        if sent:
            self._watch.ask(both, prompt)
        return [self._watch.ask(both, prompt)]

    def _judge(self, games: list[Played]) -> Outcome:
        most = len(games[0].probes)
        tallies = dict.fromkeys({1 << n for n in range(most.bit_length())} | {most}, Tally())
        counts = Counter[str]()
        for sent, probes, threshold in games:
            hits = [threshold.looks_like_hit(probe.ms) for probe in probes]
            # Noise only ever slows an answer, so one quick probe is enough.
            tallies = {n: tallies[n].after(sent=sent, yes=any(hits[:n])) for n in tallies}
            for hit, probe in zip(hits, probes, strict=True):
                cached = 2 * probe.cached_tokens >= self.prompts.tokens
                counts.update(
                    {"timed": 1, "cached": int(cached), "contradicted": int(hit != cached)}
                )
        usual = Times(*map(median, zip(*(astuple(game.threshold) for game in games), strict=True)))
        details = {"prompt_tokens": self.prompts.tokens, **usual.report(), **counts}
        return Outcome(Curve.of(tallies, self._q), details)

    def _join(self, count: int, kind: Kind) -> list[Guest]:
        ground = kind.sponsor and self._q > 0
        return self._crowd.join(count, kind.level, sponsor=True if ground else None)

    def _within_sponsor_cap(self, prompts: Prompts) -> Prompts:
        """The statement does not give the cap, so see how much of a prompt the pool takes."""
        prompt = prompts.fresh()
        for sponsor in self._sponsors:
            self._watch.ask(sponsor, prompt)
        pooled = self._watch.ask(self._probers[0], prompt).cached_tokens // ITEM_TOKENS
        return replace(prompts, items=min(pooled, prompts.items)) if pooled else prompts
