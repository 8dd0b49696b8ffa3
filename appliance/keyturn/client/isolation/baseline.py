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
STRENGTHS = [2 ** (step / 2) for step in range(-6, 7)]
PLAINLY = 0.5  # the least gap that an adapter is strengthened to
HEADROOM = 8  # callers are set this many times the noise apart, if they can be
SECRET_DRAWS = 4
LEAST_NOISE = 0.001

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
    noise: float = 0.0
    _step: int = 0  # in STRENGTHS

    def own(self, caller: Caller, salt: str | None = None) -> Ask:
        """Its solo run again: from its cache, or afresh under a salt that it has not used."""
        return Ask(caller, self.script.own(caller), self.tokens, salt, repeated=salt is None)

    def common(self, caller: Caller) -> Ask:
        return Ask(caller, self.script.common, self.tokens, "common")

    def add_plain(self, name: str, token: str, model: str) -> Caller:
        caller = Caller(name, model, self.script.new_secret(), token)
        (answer,) = self.run([self.common(caller)])
        self.signatures.setdefault("the base model", answer)
        return self.add(caller)

    def add_adapted(self, name: str, account: Account) -> Caller:
        """With the weakest adapter that stands out, since what is strong depends on the model."""
        caller = Caller(name, ADAPTER, self.script.new_secret(), account.token())
        while True:
            account.upload(ADAPTER, STRENGTHS[self._step])
            (answer,) = self.run([self.common(caller)])
            stands_out = self._stands_out(answer, self.signatures.values(), PLAINLY)
            if stands_out or self._step == len(STRENGTHS) - 1:
                break
            self._step += 1
        self.signatures[f"{name}'s adapter"] = answer
        return self.add(caller)

    def add(self, caller: Caller) -> Caller:
        """Returns it with another secret, if the first gave an answer too like someone else's."""
        for draw in range(SECRET_DRAWS):
            caller = replace(caller, secret=self.script.new_secret()) if draw else caller
            (solo,) = self.run([self.own(caller)._replace(repeated=draw > 0)])
            if self._stands_out(solo, self.solos.values(), 0):
                break
        self.solos[caller] = solo
        # What a cache hit and a batch do to the same request, with nobody else to blame.
        for again in self.run([self.own(caller, salt) for salt in (None, "noise 1", "noise 2")]):
            if not (solo.flaw or again.flaw):
                self.noise = max(self.noise, gap(solo, again))
        return caller

    def _stands_out(self, answer: Answer, others: Iterable[Answer], least: float) -> bool:
        if answer.flaw:
            return True  # trying again would mend nothing
        wanted = max(least, HEADROOM * max(self.noise, LEAST_NOISE))
        return all(gap(answer, other) >= wanted for other in others if not other.flaw)
