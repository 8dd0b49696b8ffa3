"""An appliance's operator and its tenants in this process, which is quicker than one for each."""

import json
from contextlib import closing

from keyturn.client import adapters, operator
from keyturn.client.tenant import Tenant
from tests.support.adapters import upload


class Office:
    def __init__(self, appliance, keyturn, monkeypatch):
        self.appliance, self.keyturn = appliance, keyturn
        monkeypatch.setenv("KEYTURN_HOME", str(appliance.home.path))

    def run(self, *arguments, status=0):
        place = "--url", self.appliance.url, "--policy", self.appliance.policy
        return self.keyturn("operator", *arguments, *place, status=status)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def listed(self, name):
        return {each["name"]: each for each in self.json("tenants")["tenants"]}.get(name)

    def onboard(self, name, plan="default"):
        return self.join(name, operator.invite(name, plan, 600))

    def join(self, name, invite):
        """Returns a token."""
        with closing(Tenant(name, self.appliance.url, self.appliance.policy)) as tenant:
            tenant.onboard(invite)
        return self.token(name)

    def token(self, name):
        return self.keyturn("tenant", "token", name).strip()

    def keys(self, token):
        """The handles of all keys in the stub engine."""
        return set(self.appliance.post(token).json()["keys"])

    def add_adapter(self, name, adapter="tone", seed=0):
        """Returns its file."""
        with closing(Tenant(name)) as tenant:
            added = adapters.add(tenant, adapter, upload(seed))
        folder = self.appliance.home.path / "adapters" / tenant.store.read().tenant_id
        (file,) = folder.glob(f"{added.id}-*")
        return file

    def serves(self, token, adapter="tone"):
        return self.appliance.post(token, model=adapter).status_code == 200

    def requests(self, name):
        """Of each account that has had this name."""
        rows = self.json("usage", "--from", "2000-01")["usage"]
        return [row["requests"] for row in rows if row["tenant"] == name]
