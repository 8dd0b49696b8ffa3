"""A whole run: the policies' games, then the channels', and the verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from keyturn.client.probing.channels import Neighbour, Target
from keyturn.client.probing.crowd import Crowd
from keyturn.client.probing.game import SHARE_ALL, Game, Schedule
from keyturn.client.probing.guessing import REHEARSALS, Outcome, Times, Track, worlds
from keyturn.client.probing.occupancy import Squatter
from keyturn.client.probing.stopwatch import Stopwatch
from keyturn_policies.probe.statistics import Curve, Tally

CHANNEL = "channel:"
CHANNEL_TENANTS = 3

Verdict = Literal["pass", "stop", "inconclusive"]
Observe = Callable[[Target, bool], dict[str, float]]


@dataclass(frozen=True)
class Sizes:
    games: int  # for each policy
    probes: int
    items: int
    channel_games: int  # for each channel
    fill: int  # the most prompts that may be sent to fill the device's cache

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.games, self.probes)

    @property
    def tenants(self) -> int:
        return self.schedule.tenants + (CHANNEL_TENANTS if self.channel_games else 0)

    @property
    def most_requests(self) -> int:
        requests = self.schedule.requests + self.items + 5  # a few find the prompts' size
        if not self.channel_games:
            return requests
        games = REHEARSALS + self.channel_games
        return requests + 2 + 4 * games + Squatter.most_requests(self.fill, games)


def run(crowd: Crowd, watch: Stopwatch, sizes: Sizes, track: Track) -> dict[str, Outcome]:
    game = Game(crowd, watch, sizes.schedule, sizes.items)
    outcomes = game.play(track)
    if sizes.channel_games:
        channels = _channels(crowd, watch, game, sizes, track)
        outcomes |= {CHANNEL + name: outcome for name, outcome in channels.items()}
    return outcomes


def verdict(outcomes: Mapping[str, Outcome]) -> tuple[Verdict, str]:
    """No channel bears on it, since the bound does not cover them."""
    curves = {name: outcome.curve for name, outcome in outcomes.items()}
    q, upper = curves["pool"].q, curves["pool"].strongest.upper
    for policy in "pool", "private":
        if curves[policy].must_stop:
            return "stop", f"Stop pooling: `{policy}` leaks more than q = {q:g}."
    causes = {
        SHARE_ALL: "the timing is too noisy, or the games are too few",
        "pool-sponsor": "pooling is off or stopped, the timing is too noisy, or games are too few",
    }
    for control, cause in causes.items():
        if not curves[control].must_stop:
            return "inconclusive", f"This run shows nothing: `{control}` did not fall, so {cause}."
    return "pass", (
        f"Both controls fell, and nothing shows a leak above q = {q:g}. "
        f"Against the pool, this adversary's advantage is at most {upper:.2f}."
    )


def _channels(
    crowd: Crowd, watch: Stopwatch, game: Game, sizes: Sizes, track: Track
) -> dict[str, Outcome]:
    q = crowd.statement.sharing.pool_q
    own, second, other = crowd.join(CHANNEL_TENANTS)
    stand_in, target = (Target(watch, game.prompts, guest) for guest in (second, other))

    def guess(title: str, observe: Observe) -> dict[str, Outcome]:
        rehearsed = [(hit, observe(stand_in, hit)) for hit in worlds(REHEARSALS)]
        played = [(hit, observe(target, hit)) for hit in track(worlds(sizes.channel_games), title)]
        outcomes = {}
        for name in played[0][1]:
            threshold = Times.of([(hit, seen[name]) for hit, seen in rehearsed])
            tally = Tally()
            for hit, seen in played:
                tally = tally.after(sent=hit, yes=threshold.looks_like_hit(seen[name]))
            effect = Times.of([(hit, seen[name]) for hit, seen in played])
            outcomes[name] = Outcome(Curve.of({1: tally}, q), effect.report())
        return outcomes

    neighbour = Neighbour(watch, own, game.times)
    outcomes = guess("batch, decode rate", neighbour.in_batch) | guess("queue", neighbour.in_queue)
    squatter = Squatter(watch, game.prompts, (own, second), game.times.miss)
    if sizes.fill and squatter.fill(sizes.fill, track):
        return outcomes | guess("occupancy", squatter.in_cache)
    note = (
        f"not measured: {sizes.fill * game.prompts.tokens:,} tokens did not fill the device's "
        "cache, or a revive is too quick to time; see --fill"
    )
    return outcomes | {"occupancy": Outcome(Curve.of({1: Tally()}, q), {"note": note})}
