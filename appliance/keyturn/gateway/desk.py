"""What all routes work with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from flask import request

from keyturn.errors import ApiError
from keyturn.gateway.access import Access
from keyturn.gateway.departures import Departures
from keyturn.gateway.state import State
from keyturn.protocol.tokens import Token
from keyturn.runtime import Runtime
from keyturn.settings import Settings


@dataclass(frozen=True)
class Desk:
    runtime: Runtime
    settings: Settings
    state: State
    access: Access
    operator: bytes
    tls_certificate: bytes
    clock: Callable[[], float]

    @cached_property
    def departures(self) -> Departures:
        return Departures(self.runtime, self.state)

    def authenticate(self) -> Token:
        token = self.access.authenticate(request.headers.get("authorization", ""))
        self.access.recheck(token)  # a suspension stops an owner's token here too
        self.access.authorize(token)
        return token

    def authenticate_owner(self) -> Token:
        """For the key file's own commands, which work while the tenant is suspended too."""
        token = self.access.authenticate(request.headers.get("authorization", ""))
        if not token.owner:
            raise ApiError(403, "owner_only", "This route is for `keyturn tenant`, not for tokens.")
        self.access.authorize(token)
        return token

    def as_tenant[Result](
        self, token: Token, ask_engine: Callable[[dict[str, str]], Result]
    ) -> Result:
        """Asks again if the record has changed, as when a rotation ends the request."""
        while True:
            try:
                return ask_engine(self.access.authorize(token))
            except ApiError as error:
                if error.code != "stale_record":
                    raise
                self.access.refresh(token.iss)
