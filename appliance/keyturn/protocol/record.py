"""The tenant's record: the one signed, numbered document that the appliance must obey."""

import hashlib
import secrets
from itertools import chain, zip_longest
from operator import not_
from typing import Annotated, Literal, Self

from pydantic import Field

from keyturn.protocol.signing import PublicKey, Signed
from keyturn.protocol.tokens import Token, TokenId, UserId, issued_ms
from keyturn_attestation.claims import Document, Sharing
from keyturn_policies.sharing import Level

MAX_REVOCATIONS = 10_000
MAX_LINEAGE = 64
CLOCK_SKEW_SECONDS = 60  # how far the clocks of a tenant's machines may differ

GenerationId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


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
    sharing: Level = "private"
    revocations: Revocations = Revocations()
    # Left out while unused, so that a record from before they existed signs to the same text.
    generation: int = Field(default=0, ge=0, exclude_if=not_)
    erased: bool = Field(default=False, exclude_if=not_)
    # Random ids of this generation, first, and of those that it grew from. Counting alone cannot
    # tell a copy that is behind from one that has rotated or erased on its own.
    lineage: list[GenerationId] = Field(default=[], max_length=MAX_LINEAGE, exclude_if=not_)
    accepted: Sharing = Field(default=Sharing(), exclude_if=lambda terms: terms == Sharing())

    def may_replace(self, held: "Record") -> bool:
        """A higher number is not enough: it may come from a copy that missed a change."""
        return self == held or (
            self.number > held.number
            and self.revocations.covers(held.revocations)
            and self._descends_from(held)
        )

    def revoking(self, more: Revocations) -> Self:
        merged = self.revocations.merge(more)
        return self.model_copy(update={"number": self.number + 1, "revocations": merged})

    def next_generation(self, *, erased: bool) -> Self:
        generation = _generation_after(self, erased=erased)
        return self.model_copy(update={"number": self.number + 1, **generation})

    def reconciled(self, other: Self) -> Self:
        """A record that may replace both, for a tenant whose key file has several copies."""
        older, newer = sorted([self, other], key=lambda record: record.number)
        if newer.may_replace(older):
            return newer
        if newer._descends_from(older):
            generation = newer._generation()
        elif older._descends_from(newer):
            generation = older._generation()
        else:  # Each has a change that the other missed, and only a new key honours both.
            generation = _generation_after(older, newer, erased=older.erased or newer.erased)
        return newer.revoking(older.revocations).model_copy(update=generation)

    def _generation(self) -> dict[str, object]:
        return {"generation": self.generation, "erased": self.erased, "lineage": self.lineage}

    def _descends_from(self, other: "Record") -> bool:
        if self.generation == other.generation:
            return self._generation() == other._generation()
        return self.generation > other.generation and {*other.lineage[:1]} <= {*self.lineage}


def _generation_after(*parents: Record, erased: bool) -> dict[str, object]:
    # Nearest first, so that the parents themselves are never the ones to be cut off.
    ancestors = chain.from_iterable(zip_longest(*(parent.lineage for parent in parents)))
    lineage = [secrets.token_hex(8), *dict.fromkeys(filter(None, ancestors))]
    return {
        "generation": max(parent.generation for parent in parents) + 1,
        "erased": erased,
        "lineage": lineage[:MAX_LINEAGE],
    }


def record_digest(signed: str) -> str:
    return hashlib.sha256(signed.encode()).hexdigest()
