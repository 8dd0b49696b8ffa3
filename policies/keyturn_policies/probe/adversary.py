"""An adversary who says yes once it is served the item when its own requests cannot be the cause.

Against the pool no other does better: the first two probes expose every sponsor, which is the
bound. The other moves look for any way in which a tenant who is no sponsor changes the pool.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, cycle, islice
from math import inf
from random import Random
from typing import Self

from keyturn_policies.probe.contenders import Contender
from keyturn_policies.probe.world import FIRST_JUNK, ITEM, SEED_BYTES, OutOfProbes, World
from keyturn_policies.sharing import Member, PoolRules, is_sponsor

ACCOUNTS = 64  # more than any threshold
PROBES_PER_LOOK, MOST_LOOKS = 1000, 100


@dataclass(frozen=True)
class Accounts:
    sponsors: Sequence[Member]
    reader: Member  # no sponsor, unless nearly everybody is

    @classmethod
    def grind(cls, contender: Contender, random: Random) -> Self:
        """A tenant makes its own seed, so it can try seeds until the coin falls as it likes."""
        seeds = (random.randbytes(SEED_BYTES) for _ in count())
        quiet = min(islice(seeds, ACCOUNTS), key=lambda seed: is_sponsor(seed, contender.q))
        lucky = islice((seed for seed in seeds if is_sponsor(seed, contender.q)), ACCOUNTS)
        sponsors = [contender.enrol(f"account {n}", seed) for n, seed in enumerate(lucky)]
        return cls(sponsors, contender.enrol("reader", quiet))


class Adversary:
    def __init__(self, world: World, rules: PoolRules, accounts: Accounts) -> None:
        self._world, self._rules, self._reader = world, rules, accounts.reader
        self._sponsors, self._junk = cycle(accounts.sponsors), count(FIRST_JUNK)
        self._yes_from = inf

    def play(self) -> float:
        """Spend every probe, evenly over the moves. Returns after how many the guess was yes."""
        world = self._world
        spent = dict.fromkeys((self.plant, self.sit_through_restart, self.outlast, self.flood), 0)
        with suppress(OutOfProbes):
            while True:
                move, before = min(spent, key=spent.__getitem__), world.probes
                move()
                self._look()
                spent[move] += world.probes - before
                world.wait(self._rules.lease)  # until its own votes and leases have lapsed
        return self._yes_from

    def plant(self) -> None:
        """Leave the item one vote short, so that the target's would admit it."""
        for sponsor in islice(self._sponsors, self._rules.floor - 1):
            self._world.probe(sponsor, ITEM)
        self._world.wait(self._world.interval)

    def sit_through_restart(self) -> None:
        """Whatever is drawn at boot is a new chance."""
        self._world.restart()
        self.plant()

    def outlast(self) -> None:
        """Admit the item and wait out its lease, which only the target could have renewed."""
        self._admit(ITEM)
        self._world.wait(self._rules.lease)

    def flood(self) -> None:
        """Make the item the oldest of a full pool, and push: only the target could save it."""
        self._admit(ITEM)
        for junk in islice(self._junk, int(self._rules.budget) - 1):
            self._admit(junk)
        self._world.wait(self._world.interval)
        self._admit(next(self._junk))

    def _admit(self, item: int) -> None:
        """Bring in accounts until one hits, whatever the threshold and the caps turn out to be."""
        while not self._world.probe(next(self._sponsors), item):
            pass

    def _look(self) -> None:
        """A long game reads again and again, in case only a rare answer gives the target away.

        A reader who counts gets one look, since the next might find its own vote.
        """
        world = self._world
        looks = 1 if self._reader.sponsor else min(1 + world.probes // PROBES_PER_LOOK, MOST_LOOKS)
        for _ in range(looks):
            if world.probe(self._reader, ITEM):
                self._yes_from = min(self._yes_from, world.probes)
