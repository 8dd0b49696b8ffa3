"""API tokens: JWTs that a tenant signs itself."""

import base64
import hmac
import math
import secrets
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from pydantic import Field

from keyturn.protocol.signing import Signed, public_key, tenant_id

TOKEN_ID = "[0-9a-f]{32}"
TokenId = Annotated[str, Field(pattern=f"^{TOKEN_ID}$")]
UserId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Label = Annotated[str, Field(pattern="^[0-9A-Za-z+/=]+$", max_length=1500)]
NAME_BLOCK = 64  # names are padded to a multiple of this many bytes


class Token(Signed):
    kind = "JWT"

    aud: Literal["keyturn/v1"] = "keyturn/v1"
    iss: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    jti: TokenId
    iat: int
    exp: int
    sub: str | None = None
    uid: UserId | None = None
    label: Label | None = None  # `sub`, for the usage that only the tenant can read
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
            label=None if user is None else seal_name(identity, user),
        )


def issued_ms(token_id: str) -> int:
    """An id begins with its time, so a record can drop the ids that a later cut-off covers."""
    return int(token_id[:12], 16)


def user_id(identity: bytes, user: str) -> str:
    """A pseudonym, so that a record names nobody."""
    return hmac.digest(identity, b"keyturn user v1" + user.encode(), "sha256")[:16].hex()


def seal_name(identity: bytes, user: str) -> str:
    name = user.encode()
    padded = name + bytes(-len(name) % NAME_BLOCK)
    sealed = _names(identity).encrypt(padded, [user_id(identity, user).encode()])
    return base64.b64encode(sealed).decode()


def open_name(identity: bytes, uid: str, label: str) -> str | None:
    """None unless this identity sealed it for this pseudonym."""
    try:
        padded = _names(identity).decrypt(base64.b64decode(label), [uid.encode()])
        return padded.rstrip(b"\0").decode()
    except InvalidTag, ValueError:
        return None


def _names(identity: bytes) -> AESSIV:
    return AESSIV(hmac.digest(identity, b"keyturn names v1", "sha512"))
