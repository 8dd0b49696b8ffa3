"""A release-only credential, and the one line of text that carries it."""

import base64
import hashlib
import re
import secrets
from functools import lru_cache
from typing import Self

from pydantic import Field, model_validator

from keyturn.client.keyfile import ERASED, KeyFile
from keyturn.client.pasted import unwrapped
from keyturn.errors import InputError, KeyturnError
from keyturn.protocol.names import Name
from keyturn.protocol.record import Record
from keyturn.protocol.sealing import TenantKeys
from keyturn.protocol.signing import BadSignature, PublicKey, Secret, public_key, tenant_id
from keyturn_attestation.claims import Document

PREFIX = "keyturn.release."  # base64 has no dots, so lines that ran together still come apart
VERSION = "v1."
CHECKSUM_BYTES = 8


class Credential(Document):
    """All that a release needs. The identity's secret, which signs the rest, is not here."""

    name: Name
    url: str
    public_identity: PublicKey
    releaser: Secret
    storage_key: Secret
    later_storage_keys: list[bytes] = Field(repr=False)
    sharing_seed: Secret
    record: str

    @classmethod
    def of(cls, name: str, key_file: KeyFile) -> Self:
        if key_file.current_record.erased:
            raise KeyturnError(ERASED)
        return cls(
            name=name,
            url=key_file.url,
            public_identity=key_file.public_identity,
            releaser=key_file.releaser,
            storage_key=key_file.keys.storage_key,
            later_storage_keys=key_file.keys.later_storage_keys,
            sharing_seed=key_file.keys.sharing_seed,
            record=key_file.record,
        )

    @model_validator(mode="after")
    def _check_record(self) -> Self:
        if self.current_record.releaser != public_key(self.releaser):
            raise ValueError("its record names another key")
        return self

    @property
    def tenant_id(self) -> str:
        return tenant_id(self.public_identity)

    @property
    def current_record(self) -> Record:
        return Record.verify(self.record, self.public_identity)

    @property
    def keys(self) -> TenantKeys:
        """With a new cache key: a cache lasts for one boot, so a credential need not hold one."""
        return TenantKeys(
            cache_key=secrets.token_bytes(32),
            storage_key=self.storage_key,
            later_storage_keys=self.later_storage_keys,
            sharing_seed=self.sharing_seed,
        )

    def line(self) -> str:
        body = self.model_dump_json().encode()
        encoded = base64.urlsafe_b64encode(body + _checksum(body)).decode()
        return PREFIX + VERSION + encoded.rstrip("=")


@lru_cache(maxsize=256)
def parse(text: str, origin: str) -> dict[str, Credential]:
    """The credentials in a text, by tenant. Errors name `origin`, and never quote the text."""
    before, *lines = unwrapped(text).split(PREFIX)
    if before or not lines:
        raise InputError(
            f"{origin} should hold what `keyturn tenant export NAME --release-only` prints, "
            f"which begins with `{PREFIX}`, and nothing else"
        )
    found = [_decode(line, origin) for line in lines]
    return {each.tenant_id: each for each in sorted(found, key=age)}


def age(credential: Credential) -> tuple[int, int]:
    """Sorts a tenant's latest credential last."""
    record = credential.current_record
    return record.revocations.credentials, record.number


def _decode(line: str, origin: str) -> Credential:
    if re.match(r"v\d+\.", line) and not line.startswith(VERSION):
        raise InputError(f"{origin} holds a credential of a later format; upgrade keyturn")
    try:
        data = base64.b64decode(_padded(line.removeprefix(VERSION)), b"-_", validate=True)
        body, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
    except ValueError:
        body = checksum = b""
    # One wrong letter would otherwise release a wrong storage key.
    if checksum != _checksum(body):
        raise InputError(f"{origin} holds a damaged credential; was all of it copied?")
    try:
        return Credential.model_validate_json(body)
    except ValueError, BadSignature:
        raise InputError(f"{origin} holds a credential that this keyturn cannot read") from None


def _padded(encoded: str) -> str:
    return encoded + "=" * (-len(encoded) % 4)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:CHECKSUM_BYTES]
