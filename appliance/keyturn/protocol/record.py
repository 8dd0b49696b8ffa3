"""The tenant's record: the one signed, numbered document that the appliance must obey."""

import hashlib
import secrets
from itertools import chain, zip_longest
from operator import not_
from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from keyturn.protocol.holdings import NONE, Holdings
from keyturn.protocol.signing import PublicKey, Signed
from keyturn.protocol.tokens import Token, TokenId, UserId, issued_ms
from keyturn_attestation.claims import Document, Sharing
from keyturn_policies.sharing import Level

MAX_REVOCATIONS = 10_000
MAX_LINEAGE = 64
CLOCK_SKEW_SECONDS = 60  # how far the clocks of a tenant's machines may differ

# Random ids of a change, first, and of those that it grew from. Counting alone cannot tell a copy
# that is behind from one that has made a change of its own.
Lineage = Annotated[
    list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]], Field(max_length=MAX_LINEAGE)
]


class Revocations(Document):
    """These only ever grow, so any two copies merge. A time revokes all issued up to it."""

    all_until_ms: int = 0
    users_until_ms: dict[UserId, int] = {}
    tokens: list[TokenId] = []
    credentials: int = Field(default=0, ge=0, exclude_if=not_)  # how often the releaser changed

    def __len__(self) -> int:
        return len(self.users_until_ms) + len(self.tokens)

    def until_ms(self, user: str | None) -> int:
        return max(self.all_until_ms, self.users_until_ms.get(user or "", 0))

    def revokes(self, token: Token) -> bool:
        return issued_ms(token.jti) <= self.until_ms(token.uid) or token.jti in self.tokens

    def merge(self, other: Revocations) -> Revocations:
        floor = max(self.all_until_ms, other.all_until_ms)
        users = {
            user: max(self.until_ms(user), other.until_ms(user))
            for user in sorted(self.users_until_ms | other.users_until_ms)
        }
        return Revocations(
            all_until_ms=floor,
            users_until_ms={user: until for user, until in users.items() if until > floor},
            tokens=sorted(jti for jti in {*self.tokens, *other.tokens} if issued_ms(jti) > floor),
            credentials=max(self.credentials, other.credentials),
        )

    def covers(self, other: Revocations) -> bool:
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
    lineage: Lineage = Field(default=[], exclude_if=not_)  # of the generation
    accepted: Sharing = Field(default=Sharing(), exclude_if=lambda terms: terms == Sharing())
    choices: Lineage = Field(default=[], exclude_if=not_)  # of `sharing` and `accepted`
    adapters: Holdings = Field(default_factory=lambda: NONE, exclude_if=lambda held: held == NONE)

    def may_replace(self, held: Record) -> bool:
        """A higher number is not enough: it may come from a copy that missed a change."""
        return self == held or (
            self.number > held.number
            and self.revocations.covers(held.revocations)
            and self.adapters.covers(held.adapters)
            and self._descends_from(held)
            and self._chose_after(held)
        )

    def revoking(self, more: Revocations) -> Self:
        merged = self.revocations.merge(more)
        return self.model_copy(update={"number": self.number + 1, "revocations": merged})

    def next_generation(self, *, erased: bool) -> Self:
        generation = _generation_after(self, erased=erased)
        return self.model_copy(update=generation).holding(self.adapters)

    def holding(self, adapters: Holdings) -> Self:
        """An erased tenant has none, whatever another copy has added."""
        adapters = adapters.emptied() if self.erased else adapters
        return self.model_copy(update={"number": self.number + 1, "adapters": adapters})

    def choosing(self, level: Level, accepted: Sharing) -> Self:
        """Also for the level that it has: another copy may have chosen a wider one."""
        choice = _choice_after(self, level=level, accepted=accepted)
        return self.model_copy(update={"number": self.number + 1, **choice})

    def reconciled(self, other: Self) -> Self:
        """A record that may replace both, for a tenant whose key file has several copies."""
        older, newer = sorted([self, other], key=lambda record: record.number)
        if newer.may_replace(older):
            return newer
        merged = newer._merged_generation(older) | newer._merged_choice(older)
        merged["revocations"] = newer.revocations.merge(older.revocations)
        return newer.model_copy(update=merged).holding(newer.adapters.merge(older.adapters))

    def _merged_generation(self, other: Record) -> dict[str, object]:
        for ahead, behind in (self, other), (other, self):
            if ahead._descends_from(behind):
                return ahead._generation()
        # Each has a change that the other missed, and only a new key honours both.
        return _generation_after(self, other, erased=self.erased or other.erased)

    def _merged_choice(self, other: Record) -> dict[str, object]:
        for ahead, behind in (self, other), (other, self):
            if ahead._chose_after(behind):
                return ahead._choice()
        # Each has a choice that the other missed, so only what both allow is shared.
        mine, theirs = self.accepted, other.accepted
        both = Sharing(
            catalogue=mine.catalogue if mine.catalogue == theirs.catalogue else None,
            pool_q=min(mine.pool_q, theirs.pool_q),
        )
        level = min(self.sharing, other.sharing, key=get_args(Level).index)
        return _choice_after(self, other, level=level, accepted=both)

    def _generation(self) -> dict[str, object]:
        return {"generation": self.generation, "erased": self.erased, "lineage": self.lineage}

    def _descends_from(self, other: Record) -> bool:
        if self.generation == other.generation:
            return self._generation() == other._generation()
        return self.generation > other.generation and {*other.lineage[:1]} <= {*self.lineage}

    def _choice(self) -> dict[str, object]:
        return {"sharing": self.sharing, "accepted": self.accepted, "choices": self.choices}

    def _chose_after(self, other: Record) -> bool:
        if self.choices[:1] == other.choices[:1]:
            return self._choice() == other._choice()
        return {*other.choices[:1]} <= {*self.choices}


def _generation_after(*parents: Record, erased: bool) -> dict[str, object]:
    return {
        "generation": max(parent.generation for parent in parents) + 1,
        "erased": erased,
        "lineage": _lineage_after(*(parent.lineage for parent in parents)),
    }


def _choice_after(*parents: Record, level: Level, accepted: Sharing) -> dict[str, object]:
    return {
        "sharing": level,
        "accepted": Sharing(
            catalogue=None if level == "private" else accepted.catalogue,
            pool_q=accepted.pool_q if level == "pool" else 0.0,
        ),
        "choices": _lineage_after(*(parent.choices for parent in parents)),
    }


def _lineage_after(*parents: list[str]) -> list[str]:
    # Nearest first, so that the parents themselves are never the ones to be cut off.
    ancestors = chain.from_iterable(zip_longest(*parents))
    return [secrets.token_hex(8), *dict.fromkeys(filter(None, ancestors))][:MAX_LINEAGE]


def record_digest(signed: str) -> str:
    return hashlib.sha256(signed.encode()).hexdigest()
