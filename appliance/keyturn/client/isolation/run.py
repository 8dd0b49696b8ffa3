"""The suite on a running appliance, with throw-away tenants."""

from collections.abc import Callable

from keyturn.client import adapters
from keyturn.client.isolation.asking import Asker
from keyturn.client.isolation.suite import Suite
from keyturn.client.isolation.verdict import Verdict
from keyturn.client.isolation.weights import random_adapter
from keyturn.client.probing.crowd import Crowd
from keyturn.errors import KeyturnError


def run(crowd: Crowd, tokens: int, report: Callable[[str], None]) -> Verdict:
    suite = Suite(asker := Asker(crowd.http), tokens, report)
    suite.run(lambda: _Account(crowd), crowd.statement.model_name)
    if asker.held_back:
        report("The plan's limits held some requests back, so fewer ran at once than intended.")
    return Verdict.of(suite.baseline, suite.seen)


class _Account:
    def __init__(self, crowd: Crowd) -> None:
        (guest,) = crowd.join(1)
        self.token, self._tenant = guest.token_for, crowd.as_tenant(guest)
        self._terms = adapters.terms(self._tenant)
        if not self._terms.max_adapters:
            raise KeyturnError("this plan allows no adapters; name one that does with --plan")

    def upload(self, name: str, strength: float) -> None:
        adapters.add(self._tenant, name, random_adapter(self._terms, strength))
