"""Many games against one policy, and the curve that they give.

A probe is one request from any of the adversary's accounts, whether it plants, floods or reads.
A game counts at n only if n probes were really sent in it.
"""

from collections.abc import Mapping
from random import Random

from keyturn_policies.probe.adversary import Accounts, Adversary
from keyturn_policies.probe.contenders import Contender
from keyturn_policies.probe.statistics import Curve, Tally
from keyturn_policies.probe.world import World

SHORT_GAME = 10
CONTROL_PROBES, CONTROL_SHARE = 2000, 10


def schedule(games: int, probes: int) -> dict[int, int]:
    """How many pairs of games reach each n of 1, 2, 5, 10 and so on: long games are dear."""
    steps = (step * 10**power for power in range(len(str(probes))) for step in (1, 2, 5))
    grid = [*(n for n in steps if n < probes), probes]
    return {n: max(1, round(games / 2 * min(1, SHORT_GAME / n) ** 0.8)) for n in grid}


def control_schedule(games: int, probes: int) -> dict[int, int]:
    """The controls only show that the game works, which takes fewer and shorter games."""
    return schedule(games // CONTROL_SHARE, min(probes, CONTROL_PROBES))


def measure(contender: Contender, pairs: Mapping[int, int], q: float, random: Random) -> Curve:
    """In one game of a pair the target sends the item. Each game has a new target and pool."""
    accounts = Accounts.grind(contender, random)

    def play(sends: bool) -> list[float]:
        lengths = (max(n for n in pairs if game < pairs[n]) for game in range(max(pairs.values())))
        worlds = (World(contender, sends, length, random) for length in lengths)
        return [Adversary(world, contender.rules, accounts).play() for world in worlds]

    sent, withheld = play(sends=True), play(sends=False)

    def tally(n: int, games: int) -> Tally:
        hits, false_alarms = (sum(yes <= n for yes in arm[:games]) for arm in (sent, withheld))
        return Tally(games, hits, games, false_alarms)

    return Curve.of({n: tally(n, games) for n, games in pairs.items()}, q)
