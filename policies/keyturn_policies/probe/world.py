"""One game's appliance, clock and target, as far as the adversary can act on them."""

from random import Random

from keyturn_policies.probe.contenders import Contender
from keyturn_policies.sharing import Member

ITEM, OTHER_ITEM, FIRST_JUNK = range(3)
SEED_BYTES = 32


class OutOfProbes(Exception):
    """The game is over."""


class World:
    """The target sends its prompt twice a lease for ever: the item, or else another."""

    def __init__(self, contender: Contender, sends: bool, probes: int, random: Random) -> None:
        self.probes, self.interval = 0, contender.rules.lease / 2
        self._contender, self._most_probes, self._random = contender, probes, random
        self._prompt = (ITEM if sends else OTHER_ITEM,)
        self._seed = random.randbytes(SEED_BYTES)
        self._now, self._next_send = 0.0, self.interval
        self.restart()

    def probe(self, account: Member, item: int) -> bool:
        """One request from the adversary, who sees exactly whether it hit."""
        if self.probes == self._most_probes:
            raise OutOfProbes
        self.probes += 1
        return self._policy.serve(account, (item,), 1, self._now).hits > 0

    def wait(self, seconds: float) -> None:
        self._now += seconds
        while self._next_send <= self._now:
            self._policy.serve(self._target, self._prompt, 1, self._next_send)
            self._next_send += self.interval

    def restart(self) -> None:
        contender = self._contender
        if contender.coin_per_boot:  # the adversary would grind anew, which costs it no probe
            self._seed = self._random.randbytes(SEED_BYTES)
        self._policy = contender.boot(contender.rules, self._random)
        self._target = contender.enrol("target", self._seed, contender.target_level)
