"""Judges all that users saw against what was done to the appliance, and when."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.stress.exchanges import OK
from tests.support.contract import in_contract

SECRET = "secret-"  # in each user's own prompts
UNRECORDED_TOKENS = 31  # what docs/plans.md lets a killed gateway lose of a stream


@dataclass
class Spell:
    """A stretch of time, for some users."""

    users: list
    outcomes: tuple = ()
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf

    def end(self):
        self.ended = time.monotonic()

    def touches(self, each):
        return each.user in self.users and each.began <= self.ended and self.began <= each.ended

    def holds(self, each):
        return each.user in self.users and self.began <= each.began and each.ended <= self.ended


class Oracle:
    def __init__(self, truth):
        self.truth = truth
        self.exchanges = []
        self.excuses = []  # in which requests may fail, with these outcomes alone
        self.bans = []  # from an order's acknowledgement: nothing may be served
        self.wipes = []  # from asking to acknowledgement: nothing earlier may hit afterwards

    def excuse(self, users, *outcomes):
        self.excuses.append(excuse := Spell(users, outcomes))
        return excuse

    def findings(self, charged):
        """Each kind of fault, with its cases. `charged` has each user's row of usage."""
        found = defaultdict(list)
        for kind, case in (
            *self._answers(),
            *self._failures(),
            *self._hits(),
            *self._bills(charged),
        ):
            found[kind].append(case)
        return dict(found)

    def _answers(self):
        for each in self.exchanges:
            if not self.truth.begins_right(each) or (each.outcome == OK and not self._whole(each)):
                yield "wrong answer", each
            if each.text and any(ban.holds(each) for ban in self.bans):
                yield "order lost", each

    def _whole(self, each):
        usage = each.usage or {}
        counted = usage.get("prompt_tokens"), usage.get("completion_tokens"), len(each.text)
        return counted == (len(self.truth.prompt(each)), each.length, each.length)

    def _failures(self):
        for each in self.exchanges:
            if not each.failed:
                continue
            if each.error and not in_contract(each.status, each.error):
                yield "error outside the contract", each
            if SECRET in str(each.error):
                yield "prompt in an error", each
            if not any(each.outcome in e.outcomes and e.touches(each) for e in self.excuses):
                yield "failure without cause", each

    def _hits(self):
        """Users send each other's prompts too, but may hit only what they have sent themselves."""
        sent = defaultdict(list)
        for each in self.exchanges:
            sent[each.user, self.truth.prompt(each)].append(each)
        for each in filter(hit, self.exchanges):
            wipes = (w.began for w in self.wipes if each.user in w.users and w.ended < each.began)
            since = max(wipes, default=-math.inf)
            own = (other for other in sent[each.user, self.truth.prompt(each)] if other is not each)
            if not any(other.began < each.ended and other.ended > since for other in own):
                yield "hit in another's cache, or an erased one", each

    def _bills(self, charged):
        least, most = defaultdict(Counter), defaultdict(Counter)
        for each in self.exchanges:
            name, prompt = each.user.name, len(self.truth.prompt(each))
            full = Counter(completed=1, prompt_tokens=prompt, completion_tokens=each.length)
            if each.outcome == OK:
                least[name] += full
            elif each.text:
                recorded = max(1, len(each.text) - UNRECORDED_TOKENS)
                least[name] += Counter(prompt_tokens=prompt, completion_tokens=recorded)
            most[name] += full
        for name in most:
            row = charged.get(name, Counter())
            bill = Counter({count: row[count] for count in ("prompt_tokens", "completion_tokens")})
            bill["completed"] = row["requests"] - row["failed"]
            if lost := least[name] - bill:
                yield "usage lost", (name, lost)
            if extra := bill - most[name]:
                yield "usage invented", (name, extra)


def hit(exchange):
    return exchange.usage and exchange.usage["prompt_tokens_details"]["cached_tokens"]
