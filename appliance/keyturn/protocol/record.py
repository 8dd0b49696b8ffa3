"""The tenant's record: the one signed, numbered document that the appliance must obey."""

import hashlib
from typing import Literal, Self

from pydantic import Field

from keyturn.protocol.signing import PublicKey, Signed
from keyturn.protocol.tokens import Token, TokenId, UserId, issued_ms
from keyturn_attestation.claims import Document

MAX_REVOCATIONS = 10_000
CLOCK_SKEW_SECONDS = 60  # how far the clocks of a tenant's machines may differ

SharingLevel = Literal["private", "catalogue", "pool"]


class Revocations(Document):
    """These only ever grow, so any two copies merge. A time revokes all issued up to it."""

    all_until_ms: int = 0
    users_until_ms: dict[UserId, int] = {}
    tokens: list[TokenId] = []

    def __len__(self) -> int:
        return len(self.users_until_ms) + len(self.tokens)

    def until_ms(self, user: str | None) -> int:
        return max(self.all_until_ms, self.users_until_ms.get(user or "", 0))

    def revokes(self, token: Token) -> bool:
        return issued_ms(token.jti) <= self.until_ms(token.uid) or token.jti in self.tokens

    def merge(self, other: "Revocations") -> "Revocations":
        floor = max(self.all_until_ms, other.all_until_ms)
        users = {
            user: max(self.until_ms(user), other.until_ms(user))
            for user in sorted(self.users_until_ms | other.users_until_ms)
        }
        return Revocations(
            all_until_ms=floor,
            users_until_ms={user: until for user, until in users.items() if until > floor},
            tokens=sorted(jti for jti in {*self.tokens, *other.tokens} if issued_ms(jti) > floor),
        )

    def covers(self, other: "Revocations") -> bool:
        return self.merge(other) == self.merge(self)


class Record(Signed):
    kind = "keyturn-record"

    version: Literal[1] = 1
    number: int = Field(ge=1)
    releaser: PublicKey  # signs visits; it cannot sign tokens or records
    sharing: SharingLevel = "private"
    revocations: Revocations = Revocations()

    def may_replace(self, held: "Record") -> bool:
        """A higher number is not enough: it may come from a copy that missed a revocation."""
        return self == held or (
            self.number > held.number and self.revocations.covers(held.revocations)
        )

    def revoking(self, more: Revocations) -> Self:
        merged = self.revocations.merge(more)
        return self.model_copy(update={"number": self.number + 1, "revocations": merged})

    def reconciled(self, other: Self) -> Self:
        """A record that may replace both, for a tenant whose key file has several copies."""
        older, newer = sorted([self, other], key=lambda record: record.number)
        return newer if newer.may_replace(older) else newer.revoking(older.revocations)


def record_digest(signed: str) -> str:
    return hashlib.sha256(signed.encode()).hexdigest()
