"""A visit: the one request with which a tenant brings its record, and perhaps its keys."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, ValidationError

from keyturn.errors import ApiError
from keyturn.protocol.record import Record
from keyturn.protocol.signing import BadSignature, PublicKey, Signed, tenant_id
from keyturn_attestation.claims import Document, Statement

# How the gateway names a request's tenant, user, plan and checked record to the engine.
TENANT_HEADER = "x-keyturn-tenant"
USER_HEADER = "x-keyturn-user"
PLAN_HEADER = "x-keyturn-plan"
RECORD_HEADER = "x-keyturn-record"


class Proof(Signed):
    kind = "keyturn-visit"

    version: Literal[1] = 1
    statement: str = Field(max_length=1 << 14)  # binds the visit to one boot
    record: str
    time: float = Field(ge=0, le=1 << 37)
    sealed_keys: bytes | None = None


@dataclass(frozen=True)
class VerifiedVisit:
    tenant: str
    proof: Proof
    record: Record
    statement: Statement


class Visit(Document):
    identity: PublicKey
    proof: str
    invite: str | None = None

    def verify(self) -> VerifiedVisit:
        """The identity signs the record, which names the key that signs the proof."""
        try:
            record = Record.verify(Proof.unverified(self.proof).record, self.identity)
            proof = Proof.verify(self.proof, record.releaser)
            statement = Statement.model_validate_json(proof.statement)
        except BadSignature, ValidationError:
            raise ApiError(401, "invalid_signature", "The tenant's signature fails.") from None
        return VerifiedVisit(tenant_id(self.identity), proof, record, statement)


class Standing(Document):
    """What the engine holds for a tenant, but for its keys."""

    record: str
    released: bool
    signed_time: float
    as_of: int  # orders answers that overtake each other


class Receipt(Document):
    """The gateway's answer to a visit."""

    name: str
    plan: str
    released: bool
    signed_time: float
    poll_seconds: float
    suspended: bool = False
