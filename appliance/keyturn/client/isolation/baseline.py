"""Each caller's solo run, taken before the next caller exists.

A fault that is there all along would spoil a solo run and a later answer alike. But an adapter that
answers unlike the base model and every adapter so far can only be the one that was just uploaded.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from keyturn.client.isolation.answers import Answer, gap
from keyturn.client.isolation.callers import Ask, Caller, Script

ADAPTER = "audit"  # every tenant's has this name
STRENGTHS = tuple(2 ** (step / 2) for step in range(-6, 7))
BASE = "the base model"
HEADROOM = 12  # callers are set this many times the base model's noise apart, if they can be
LEAST_AIM, MOST_AIM = 0.5, 1.5  # for more, an adapter must wreck the model, and its noise soars
SECRET_DRAWS = 4

Run = Callable[[Sequence[Ask]], list[Answer]]


class Account(Protocol):
    def token(self, user: str | None = None) -> str: ...

    def upload(self, name: str, strength: float) -> None: ...


@dataclass
class Baseline:
    run: Run
    tokens: int
    script: Script = field(default_factory=Script)
    solos: dict[Caller, Answer] = field(default_factory=dict)
    # Answers to the common prompt: the base model's, and each adapter's.
    signatures: dict[str, Answer] = field(default_factory=dict)
    # By the same names: the widest gap between a solo run and its repeats.
    noises: dict[str, float] = field(default_factory=dict)
    _strengths: Sequence[float] = STRENGTHS

    def own(self, caller: Caller, salt: str | None = None) -> Ask:
        """Its solo run again: from its cache, or afresh under a salt that it has not used."""
        return Ask(caller, self.script.own(caller), self.tokens, salt, repeated=salt is None)

    def common(self, caller: Caller) -> Ask:
        return Ask(caller, self.script.common, self.tokens, "common")

    def add_plain(self, name: str, token: str, model: str) -> Caller:
        caller = Caller(name, model, self.script.new_secret(), token)
        (answer,) = self.run([self.common(caller)])
        self.signatures.setdefault(BASE, answer)
        return self.add(caller)

    def add_adapted(self, name: str, account: Account) -> Caller:
        """With the weakest adapter that stands out, since what is strong depends on the model."""
        caller = Caller(name, ADAPTER, self.script.new_secret(), account.token(), adapted=True)
        for strength in self._strengths:
            account.upload(ADAPTER, strength)
            (answer,) = self.run([self.common(caller)])
            if self._stands_out(answer, self.signatures.values()):
                break
        if self.signatures.keys() == {BASE}:  # the others begin where the first ended
            self._strengths = STRENGTHS[STRENGTHS.index(strength) :]
        self.signatures[weights_of(caller)] = answer
        return self.add(caller)

    def add(self, caller: Caller) -> Caller:
        """Returns it with another secret, if the first gave an answer too like someone else's."""
        for draw in range(SECRET_DRAWS):
            caller = replace(caller, secret=self.script.new_secret()) if draw else caller
            (solo,) = self.run([self.own(caller)._replace(repeated=draw > 0)])
            if self._stands_out(solo, self.solos.values()):
                break
        self.solos[caller] = solo
        # What a cache hit and a batch do to the same request, with nobody else to blame.
        repeats = self.run([self.own(caller, salt) for salt in (None, "noise 1", "noise 2")])
        gaps = [gap(solo, again) for again in repeats if not (solo.flaw or again.flaw)]
        self.noises[weights_of(caller)] = max([self.noises.get(weights_of(caller), 0), *gaps])
        return caller

    def _stands_out(self, answer: Answer, others: Iterable[Answer]) -> bool:
        if answer.flaw:
            return True  # trying again would mend nothing
        aim = min(max(HEADROOM * self.noises.get(BASE, 0), LEAST_AIM), MOST_AIM)
        return all(gap(answer, other) >= aim for other in others if not other.flaw)


def weights_of(caller: Caller) -> str:
    return f"{caller.name}'s adapter" if caller.adapted else BASE
