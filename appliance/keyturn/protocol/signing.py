"""Signed documents: compact JWS with EdDSA and nothing else."""

import hashlib
from typing import Annotated, ClassVar, Self

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

from keyturn.protocol.limits import VISIT
from keyturn_attestation.claims import Document

PublicKey = Annotated[bytes, Field(min_length=32, max_length=32)]
Secret = Annotated[bytes, Field(min_length=32, max_length=32, repr=False)]

_jws = jwt.PyJWS(algorithms=["EdDSA"])


class BadSignature(Exception):
    """Malformed, of another kind or signed by another key: callers are not told which."""


class Signed(Document):
    # The header's `typ`, so that a signature on one kind of document never passes for another.
    kind: ClassVar[str]

    def sign(self, secret: bytes) -> str:
        return _jws.encode(
            self.model_dump_json(exclude_none=True).encode(),
            jwt.Key.load(Ed25519PrivateKey.from_private_bytes(secret), "EdDSA"),
            algorithm="EdDSA",
            headers={"typ": self.kind},
        )

    @classmethod
    def verify(cls, text: str, signer: bytes) -> Self:
        return cls._decode(text, jwt.Key.load(Ed25519PublicKey.from_public_bytes(signer), "EdDSA"))

    @classmethod
    def unverified(cls, text: str) -> Self:
        return cls._decode(text, None)

    @classmethod
    def _decode(cls, text: str, key: jwt.Key | None) -> Self:
        try:
            signed = _jws.decode_complete(
                text, key or "", ["EdDSA"], {"verify_signature": key is not None}
            )
            if signed["header"].get("typ") != cls.kind or not VISIT.allows(signed["payload"]):
                raise BadSignature
            return cls.model_validate_json(signed["payload"])
        except jwt.PyJWTError, ValueError, RecursionError:
            raise BadSignature from None


def public_key(secret: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def tenant_id(identity: bytes) -> str:
    """A tenant is the fingerprint of its public key, so no stored state can rename it."""
    return hashlib.sha256(identity).hexdigest()
