"""A whole run: the policies' games, then the channels'."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from keyturn.client.probing.channels import Neighbour
from keyturn.client.probing.crowd import Crowd
from keyturn.client.probing.game import Game, Schedule
from keyturn.client.probing.guessing import Calibration, Outcome, Seen, Times, Track, worlds
from keyturn.client.probing.occupancy import Squatter
from keyturn.client.probing.prompts import Target
from keyturn.client.probing.stopwatch import Stopwatch
from keyturn.errors import InputError
from keyturn_policies.probe.statistics import Curve, Tally

CHANNEL = "channel:"
CHANNEL_TENANTS = 3
MAX_GAMES, MAX_PROBES = 100_000, 1000

Observe = Callable[[Target, bool], Seen]


@dataclass(frozen=True)
class Sizes:
    games: int = 300  # against the pool, and as many against share-all
    probes: int = 2
    items: int = 4
    channel_games: int = 60  # for each channel
    fill: int = 16  # the most prompts that may be sent to fill the device's cache

    def __post_init__(self) -> None:
        if self.channel_games == 1:
            raise InputError(
                "--channel-games is 0, or at least 2: one for a hit and one for a miss"
            )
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
        games = Calibration.rehearsals(self.channel_games) + self.channel_games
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
        calibration = Calibration(partial(observe, stand_in))
        tallies, played = defaultdict[str, Tally](Tally), []
        for hit in track(worlds(sizes.channel_games), title):
            calibration.before_game()
            played.append((hit, seen := observe(target, hit)))
            for name, ms in seen.items():
                yes = calibration.times(name).looks_like_hit(ms)
                tallies[name] = tallies[name].after(sent=hit, yes=yes)
        return {
            name: Outcome(Curve.of({1: tally}, q), Times.of(played, name).report())
            for name, tally in tallies.items()
        }

    neighbour = Neighbour(watch, own, game.times)
    outcomes = guess("batch, decode rate", neighbour.in_batch) | guess("queue", neighbour.in_queue)
    squatter = Squatter(watch, game.prompts, own, game.times.miss)
    filled, bait = squatter.fill(sizes.fill, track)
    if filled:
        return outcomes | guess("occupancy", squatter.in_cache)
    note = (
        f"not measured. Its own hit took {bait.hit:.1f} ms, and {bait.miss:.1f} ms after "
        f"{sizes.fill * game.prompts.tokens:,} other tokens: they did not fill the device's cache "
        "(see --fill), or a revive is too quick to time"
    )
    return outcomes | {"occupancy": Outcome(Curve.of({1: Tally()}, q), {"note": note})}
