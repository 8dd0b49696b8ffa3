"""Whether a token opens anything, judged by the record that the engine holds."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from keyturn.errors import ApiError
from keyturn.gateway.state import Account, State
from keyturn.protocol.record import Record, Revocations, record_digest
from keyturn.protocol.signing import BadSignature
from keyturn.protocol.tokens import Token
from keyturn.protocol.visit import PLAN_HEADER, RECORD_HEADER, TENANT_HEADER, USER_HEADER, Standing
from keyturn_policies.plans import Plan

RECENT = 1024  # tokens and accounts that are remembered, at about 3 kB for each
_NO_REVOCATIONS = Revocations()
# One text for all causes, so that it does not tell who is a tenant here.
INVALID = (
    "The token is not valid. Send all that `keyturn tenant token` printed, with no quotes, "
    "to an appliance at which its tenant is onboarded."
)

# Applications send the same token again and again. Expiry and revocation are never cached.
_verified = lru_cache(RECENT)(Token.verify)


@lru_cache(RECENT)
def _unverified_issuer(text: str) -> str:
    return Token.unverified(text).iss


def _refusal(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message)


def _check_revocations(revocations: Revocations, token: Token) -> None:
    if revocations.revokes(token):
        raise _refusal("The token has been revoked.")


@lru_cache(RECENT)
def _account(state: State, revision: int, tenant: str) -> Account:
    if account := state.account(tenant):
        return account
    raise _refusal(INVALID)


@dataclass(frozen=True, slots=True)
class _Known:
    """Kept small: there is one for every tenant, however idle."""

    revocations: Revocations
    record_digest: bytes
    signed_time: float
    as_of: int


class Access:
    """Remembers what the engine last said of each tenant. The engine refuses a request that was
    checked against any other record than its own, so a stale memory admits nothing."""

    def __init__(
        self, state: State, ask_engine: Callable[[str], Standing], clock: Callable[[], float]
    ) -> None:
        self._state, self._ask_engine, self._clock = state, ask_engine, clock
        self._known: dict[str, _Known] = {}

    def authenticate(self, authorization: str) -> Token:
        scheme, _, text = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise _refusal("Send a tenant's token as `Authorization: Bearer TOKEN`.")
        try:
            account = _account(self._state, self._state.revision, _unverified_issuer(text.strip()))
            return _verified(text.strip(), account.identity)
        except BadSignature:
            raise _refusal(INVALID) from None

    def authorize(self, token: Token) -> dict[str, str]:
        """The headers that name the token's tenant and user to the engine."""
        if token.exp <= self._clock():
            raise _refusal("The token has expired.")
        known = self._known.get(token.iss) or self._first_heard(token)
        if token.exp <= known.signed_time:  # the host owns the clock, and may have turned it back
            raise _refusal("The token has expired.")
        try:
            self.recheck(token)
        except ApiError as error:
            if not (token.owner and error.code == "tenant_suspended"):
                raise
        return {
            PLAN_HEADER: self.plan(token).model_dump_json(exclude_defaults=True),
            TENANT_HEADER: token.iss,
            USER_HEADER: token.uid or "",
            RECORD_HEADER: known.record_digest.hex(),
        }

    def account(self, token: Token) -> Account:
        """Raises once the tenant is removed or its key blocked, even during a request."""
        return _account(self._state, self._state.revision, token.iss)

    def plan(self, token: Token) -> Plan:
        return self._state.plan(self.account(token).plan)

    def recheck(self, token: Token) -> None:
        """Cheap enough for each event of a stream."""
        if known := self._known.get(token.iss):
            _check_revocations(known.revocations, token)
        if self.account(token).suspended:
            raise ApiError(403, "tenant_suspended", "The operator has suspended this tenant.")

    def _first_heard(self, token: Token) -> _Known:
        try:
            return self.refresh(token.iss)
        except ApiError:
            # Until the engine has a record, the disk's may refuse a token. It admits none.
            with suppress(BadSignature):
                stored = Record.unverified(self._state.record(token.iss))
                _check_revocations(stored.revocations, token)
            raise

    def refresh(self, tenant: str) -> _Known:
        return self.learn(tenant, self._ask_engine(tenant))

    def learn(self, tenant: str, standing: Standing) -> _Known:
        if tenant not in self._known or self._known[tenant].as_of < standing.as_of:
            revocations = Record.unverified(standing.record).revocations
            self._known[tenant] = _Known(
                _NO_REVOCATIONS if revocations == _NO_REVOCATIONS else revocations,
                bytes.fromhex(record_digest(standing.record)),
                standing.signed_time,
                standing.as_of,
            )
        return self._known[tenant]
