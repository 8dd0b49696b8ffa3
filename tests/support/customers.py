"""Tenants on plans of their own, and their usage, all in this process."""

import secrets
from contextlib import closing
from datetime import UTC, datetime

from keyturn.client import operator, tokens, usage
from keyturn.client.periods import EPOCH, Period
from keyturn.client.tenant import Tenant
from keyturn_policies.plans import Plan

ALWAYS = Period(EPOCH, datetime(2100, 1, 1, tzinfo=UTC))


class Customer:
    def __init__(self, appliance, monkeypatch, **limits):
        monkeypatch.setenv("KEYTURN_HOME", str(appliance.home.path))
        self.appliance, self.name = appliance, f"c{secrets.token_hex(4)}"
        if limits:
            with operator.Console(appliance.url, appliance.policy) as console:
                console.plans(console.plans() | {self.name: Plan(**limits)})
        self.tenant = Tenant(self.name, appliance.url, appliance.policy)
        with closing(self.tenant):
            self.tenant.onboard(operator.invite(self.name, self.name if limits else "default", 600))
        self.token = self.token_for(None)

    def token_for(self, user, **changes):
        key_file = self.tenant.store.read()
        return tokens.issue(key_file, user, 3600).model_copy(update=changes).sign(key_file.identity)

    def post(self, *route, **fields):
        return self.appliance.post(self.token, *route, **fields)

    def stream(self, **fields):
        request = self.appliance.request(self.token, stream=True, **fields)
        return closing(self.appliance.http.send(request, stream=True))

    def rows(self):
        with closing(self.tenant):
            return usage.of_tenant(self.tenant, ALWAYS, None)

    def used(self):
        """Requests, failures, prompt tokens and completion tokens."""
        return tuple(usage.total(self.rows()).values())[:4]


def metric(appliance, series):
    """Needs the operator's home, as a `Customer` leaves it."""
    lines = usage.metrics(appliance.url, appliance.policy).splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"{series} ")), 0)
