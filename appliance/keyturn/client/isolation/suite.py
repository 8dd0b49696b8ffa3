"""Who asks when. `verdict` judges what they get."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from keyturn.client.isolation.answers import Answer
from keyturn.client.isolation.asking import Asker
from keyturn.client.isolation.baseline import BASE, Account, Baseline
from keyturn.client.isolation.callers import Ask, Caller
from keyturn.errors import ApiError, KeyturnError

PLAIN, ADAPTED = 2, 5
USERS = "ann", "bob"
LONG = 8  # a long answer, in ordinary ones
SWITCHES = 10
BURST, BYSTANDER = 20, 2  # one tenant's requests, and each other's: 32 in all
SOLO = "solo runs"


class Seen(NamedTuple):
    check: str
    ask: Ask
    answer: Answer
    reference: Answer | None  # what it must equal


class Suite:
    def __init__(self, asker: Asker, tokens: int, report: Callable[[str], None]) -> None:
        self._asker, self._report = asker, report
        self.baseline = Baseline(self._run, tokens)
        self.seen: list[Seen] = []
        self._check = SOLO
        self._plain: list[Caller] = []
        self._adapted: list[Caller] = []
        self._users: list[Caller] = []

    def run(self, enrol: Callable[[], Account], model: str) -> None:
        self._set_up(enrol, model)
        checks = {
            "after a long answer": self._after_long_answers,
            "each adapter in turn": self._in_turn,
            "five adapters at once": self._at_once,
            "two users of one tenant": self._two_users,
            "ten rapid switches": self._switches,
            "a burst": self._burst,
        }
        for number, (name, check) in enumerate(checks.items(), 1):
            self._report(f"Check {number} of {len(checks)}: {name}")
            self._check = name
            check()

    def _set_up(self, enrol: Callable[[], Account], model: str) -> None:
        accounts = []
        for number in range(1, PLAIN + ADAPTED + 1):
            self._report(f"Tenant {number} of {PLAIN + ADAPTED}: onboarding, and its solo run")
            name, account = f"tenant {number}", enrol()
            accounts.append(account)
            if number == 1:
                self._try_the_model(Caller(name, model, "", account.token()))
            if number <= PLAIN:
                self._plain.append(self.baseline.add_plain(name, account.token(), model))
            else:
                self._adapted.append(self.baseline.add_adapted(name, account))

        for user in USERS:  # on the base model, since an adapter may drown their prompts out
            secret, token = self.baseline.script.new_secret(), accounts[0].token(user)
            caller = Caller(f"tenant 1's user {user}", model, secret, token)
            self._users.append(self.baseline.add(caller))

    def _try_the_model(self, caller: Caller) -> None:
        """A model that cannot run the suite is no finding."""
        caller = replace(caller, secret=self.baseline.script.new_secret())
        try:
            self._asker.ask(self.baseline.own(caller, "trial"))
        except ApiError as error:
            raise KeyturnError(f"the suite's first request was refused: {error}") from None

    def _after_long_answers(self) -> None:
        plain, adapted = self._plain, self._adapted
        pairs = (adapted[0], adapted[1]), (adapted[2], plain[0]), (plain[1], adapted[3])
        longest = LONG * self.baseline.tokens
        for number, (first, second) in enumerate(pairs):
            while True:
                salt = f"long {number}, {longest}"
                ask = self.baseline.own(first, salt)._replace(tokens=longest)
                (answer,) = self._asker.together([ask])
                if not answer.refused or longest == self.baseline.tokens:
                    break
                longest //= 2  # the context, or the plan, is too small
            self._note(ask, answer)
            self._run([self.baseline.own(second, salt)])

    def _in_turn(self) -> None:
        for caller in self._adapted:
            self._run([self.baseline.own(caller)])

    def _at_once(self) -> None:
        for salt in "at once", None:
            self._run([self.baseline.own(caller, salt) for caller in self._adapted])

    def _two_users(self) -> None:
        for user in self._users:
            (answer,) = self._asker.together([ask := self.baseline.common(user)])
            self.seen.append(Seen(self._check, ask, answer, self.baseline.signatures[BASE]))
        for salt in "users", None:
            self._run([self.baseline.own(user, salt) for user in self._users])

    def _switches(self) -> None:
        """Between two adapters, and from each to the base model and back."""
        one, other, plain = *self._adapted[:2], self._plain[0]
        turns = [one, other, one, plain, other, plain]
        for number in range(SWITCHES + 1):
            self._run([self.baseline.own(turns[number % len(turns)])])

    def _burst(self) -> None:
        loud, *others = self._adapted + self._plain
        asks = [
            self.baseline.own(caller, f"burst {number}" if number % 2 else None)
            for caller, count in [(loud, BURST), *((other, BYSTANDER) for other in others)]
            for number in range(count)
        ]
        self._run(asks)

    def _run(self, asks: Sequence[Ask]) -> list[Answer]:
        answers = self._asker.together(asks)
        for ask, answer in zip(asks, answers, strict=True):
            self._note(ask, answer)
        return answers

    def _note(self, ask: Ask, answer: Answer) -> None:
        self.seen.append(Seen(self._check, ask, answer, self.baseline.solos.get(ask.caller)))
