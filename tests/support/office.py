"""An appliance's operator and its tenants in this process, which is quicker than one for each."""

import hashlib
import json
from contextlib import closing

from keyturn.client import operator
from keyturn.client.keyfile import KeyStore
from keyturn.client.tenant import Tenant
from keyturn.protocol.holdings import file_name, version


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

    def adapter_file(self, name, content=b"sealed"):
        """Named as the engine names one, and ahead of the tenant's record."""
        folder = self.appliance.home.path / "adapters" / KeyStore(name).read().tenant_id
        folder.mkdir(exist_ok=True)
        path = folder / file_name("a" * 32, version(1, hashlib.sha256(content).hexdigest()))
        path.write_bytes(content)
        return path
