"""A tenant's key file: all that it needs, and all that it must not lose."""

import hmac
import re
import secrets
from collections.abc import Callable
from operator import not_
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import Field, model_validator

from keyturn.errors import InputError, KeyturnError
from keyturn.files import exists, home, read_json, write_json
from keyturn.protocol.names import NAME, NAME_RULE
from keyturn.protocol.record import Record, Revocations
from keyturn.protocol.sealing import TenantKeys
from keyturn.protocol.signing import BadSignature, Secret, public_key, tenant_id
from keyturn_attestation.claims import Document

ERASED = "this tenant is erased, and has no key; `keyturn tenant release` starts afresh"
MAX_CREDENTIAL_REVOCATIONS = 256


class KeyFile(Document):
    version: Literal[1] = 1
    url: str
    policy: str
    identity: Secret  # signs tokens and records
    releaser: Secret  # signs visits
    keys: TenantKeys
    record: str
    reinvite: str | None = Field(default=None, exclude_if=not_)  # the one that it was made for

    @classmethod
    def generate(cls, url: str, policy: Path, reinvite: str | None = None) -> Self:
        identity, releaser, cache, storage, seed = (secrets.token_bytes(32) for _ in range(5))
        return cls(
            url=url,
            policy=str(policy),
            identity=identity,
            releaser=releaser,
            keys=TenantKeys(cache_key=cache, storage_key=storage, sharing_seed=seed),
            record=Record(number=1, releaser=public_key(releaser)).sign(identity),
            reinvite=reinvite,
        )

    @model_validator(mode="after")
    def _check_record(self) -> Self:
        try:
            self.open_record(self.record)
        except BadSignature:
            raise ValueError("damaged: its record is not signed by its own key") from None
        return self

    @property
    def public_identity(self) -> bytes:
        return public_key(self.identity)

    @property
    def tenant_id(self) -> str:
        return tenant_id(self.public_identity)

    @property
    def current_record(self) -> Record:
        return self.open_record(self.record)

    def open_record(self, signed: str) -> Record:
        return Record.verify(signed, self.public_identity)

    def with_record(self, record: Record) -> Self:
        """A new generation replaces the cache key, so no copy that hears of it has the old one."""
        keys, releaser = self.keys, self.releaser
        if record.generation != self.current_record.generation:
            keys = keys.with_cache_key(secrets.token_bytes(32))
        if count := record.revocations.credentials:
            # Derived, so that each copy of the key file follows, and no credential can.
            later = [self._derived("storage", number + 1) for number in range(count)]
            keys = keys.model_copy(update={"later_storage_keys": later})
            releaser = self._derived("releaser", count)
            record = record.model_copy(update={"releaser": public_key(releaser)})
        signed = record.sign(self.identity)
        return self.model_copy(update={"record": signed, "keys": keys, "releaser": releaser})

    def _derived(self, purpose: str, number: int) -> bytes:
        return hmac.digest(self.identity, f"keyturn {purpose} v1 {number}".encode(), "sha256")

    def without_credentials(self) -> Self:
        """Also a new generation, since the engine's key may be of a thief's choosing."""
        record = self.current_record
        if (count := record.revocations.credentials + 1) > MAX_CREDENTIAL_REVOCATIONS:
            raise KeyturnError(
                f"a key file revokes its credentials {MAX_CREDENTIAL_REVOCATIONS} times at most; "
                "ask the operator to reinvite you"
            )
        record = record.revoking(Revocations(credentials=count))
        return self.with_record(record.next_generation(erased=record.erased))

    def rotated(self) -> Self:
        # A scheduled rotation must not bring an erased tenant back.
        if (record := self.current_record).erased:
            raise KeyturnError(ERASED)
        return self.with_record(record.next_generation(erased=False))

    def erased(self) -> Self:
        return self.with_record(self.current_record.next_generation(erased=True))

    def revived(self) -> Self:
        record = self.current_record
        return self.with_record(record.next_generation(erased=False)) if record.erased else self


class KeyStore:
    """One tenant's key file in the home, which commands and an agent may change at once."""

    def __init__(self, name: str) -> None:
        if not re.fullmatch(NAME, name):
            raise InputError(f"a tenant's name is {NAME_RULE}")
        self.name, self.path = name, home() / "tenants" / f"{name}.key"

    def read(self) -> KeyFile:
        return read_json(self._existing_path(), KeyFile)

    def create(self, key_file: KeyFile) -> None:
        write_json(self.path, key_file)

    def update(self, change: Callable[[KeyFile], KeyFile]) -> KeyFile:
        with FileLock(self._existing_path().resolve().with_suffix(".lock"), mode=0o600):
            before = self.read()
            if (after := change(before)) != before:
                write_json(self.path, after, replace=True)
            return after

    def _existing_path(self) -> Path:
        if not exists(self.path):
            raise InputError(
                f"there is no key file {self.path}; run `keyturn tenant onboard {self.name}`"
            )
        return self.path
