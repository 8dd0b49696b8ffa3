"""A whole run: the policies' games, then the channels'."""

from collections.abc import Callable
from dataclasses import dataclass

from keyturn.client.probing.channels import Neighbour, Target
from keyturn.client.probing.crowd import Crowd
from keyturn.client.probing.game import Game, Schedule
from keyturn.client.probing.guessing import REHEARSALS, Outcome, Times, Track, worlds
from keyturn.client.probing.occupancy import Squatter
from keyturn.client.probing.stopwatch import Stopwatch
from keyturn.errors import InputError
from keyturn_policies.probe.statistics import Curve, Tally

CHANNEL = "channel:"
CHANNEL_TENANTS = 3
MAX_GAMES, MAX_PROBES = 100_000, 1000

Observe = Callable[[Target, bool], dict[str, float]]


@dataclass(frozen=True)
class Sizes:
    games: int = 300  # for each policy
    probes: int = 4
    items: int = 4
    channel_games: int = 100  # for each channel
    fill: int = 32  # the most prompts that may be sent to fill the device's cache

    def __post_init__(self) -> None:
        if self.games > MAX_GAMES or self.probes > MAX_PROBES:
            raise InputError(
                "each game and each probe registers a tenant, so --url takes at most "
                f"{MAX_GAMES:,} games and {MAX_PROBES:,} probes"
            )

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
