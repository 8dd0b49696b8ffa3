"""API tokens: JWTs that a tenant signs itself."""

import hmac
import math
import secrets
from typing import Annotated, Literal, Self

from pydantic import Field

from keyturn.protocol.signing import Signed, public_key, tenant_id

TOKEN_ID = "[0-9a-f]{32}"
TokenId = Annotated[str, Field(pattern=f"^{TOKEN_ID}$")]
UserId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Token(Signed):
    kind = "JWT"

    aud: Literal["keyturn/v1"] = "keyturn/v1"
    iss: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    jti: TokenId
    iat: int
    exp: int
    sub: str | None = None
    uid: UserId | None = None
    owner: Literal[True] | None = None  # for the key file's own commands, and never printed

    @classmethod
    def issue(
        cls, identity: bytes, user: str | None, lifetime: float, now_ms: int, after_ms: int = 0
    ) -> Self:
        """The id is dated past `after_ms`, the cut-off of earlier revocations."""
        return cls(
            iss=tenant_id(public_key(identity)),
            jti=f"{max(now_ms, after_ms + 1):012x}{secrets.token_hex(10)}",
            iat=now_ms // 1000,
            exp=math.ceil(now_ms / 1000 + lifetime),
            sub=user,
            uid=None if user is None else user_id(identity, user),
        )


def issued_ms(token_id: str) -> int:
    """An id begins with its time, so a record can drop the ids that a later cut-off covers."""
    return int(token_id[:12], 16)


def user_id(identity: bytes, user: str) -> str:
    """A pseudonym, so that a record names nobody."""
    return hmac.digest(identity, b"keyturn user v1" + user.encode(), "sha256")[:16].hex()
