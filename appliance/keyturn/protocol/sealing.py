"""A tenant's keys on their way to the engine: HPKE with ML-KEM-768 and X25519."""

import hashlib
from operator import not_
from typing import Annotated, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519
from pydantic import Field

from keyturn.errors import ApiError
from keyturn.protocol.signing import Secret
from keyturn_attestation.claims import Document

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_X25519_BYTES = 32


class TenantKeys(Document):
    cache_key: Secret
    storage_key: Secret
    sharing_seed: Secret
    # One for each revocation of credentials, whose holders know the earlier ones. The last writes.
    later_storage_keys: list[Annotated[bytes, Field(min_length=32, max_length=32)]] = Field(
        default=[], max_length=256, repr=False, exclude_if=not_
    )

    def with_cache_key(self, cache_key: bytes) -> Self:
        return self.model_copy(update={"cache_key": cache_key})


def seal(keys: TenantKeys, release_key: bytes, tenant: str, statement: str) -> bytes:
    recipient = hpke.MLKEM768X25519PublicKey(
        mlkem.MLKEM768PublicKey.from_public_bytes(release_key[:-_X25519_BYTES]),
        x25519.X25519PublicKey.from_public_bytes(release_key[-_X25519_BYTES:]),
    )
    return _SUITE.encrypt(keys.model_dump_json().encode(), recipient, _context(tenant, statement))


class ReleaseKey:
    """Made by each engine as it starts, and never stored."""

    def __init__(self) -> None:
        lattice, curve = mlkem.MLKEM768PrivateKey.generate(), x25519.X25519PrivateKey.generate()
        self._private = hpke.MLKEM768X25519PrivateKey(lattice, curve)
        self.public = lattice.public_key().public_bytes_raw()
        self.public += curve.public_key().public_bytes_raw()

    def open(self, sealed: bytes, tenant: str, statement: str) -> TenantKeys:
        try:
            plain = _SUITE.decrypt(sealed, self._private, _context(tenant, statement))
            return TenantKeys.model_validate_json(plain)
        except InvalidTag, ValueError:
            raise ApiError(400, "invalid_release", "The sealed keys cannot be opened.") from None


def _context(tenant: str, statement: str) -> bytes:
    """Names the tenant too, so that nobody can present another's sealed keys as its own."""
    return b"keyturn release v1" + tenant.encode() + hashlib.sha256(statement.encode()).digest()
