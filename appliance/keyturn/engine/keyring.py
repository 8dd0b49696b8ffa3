"""Tenants' records and keys, which live in the engine's memory and nowhere else."""

import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from keyturn.errors import ApiError, key_not_released, stale_record, stale_statement
from keyturn.protocol.record import Record, record_digest
from keyturn.protocol.sealing import ReleaseKey, TenantKeys
from keyturn.protocol.visit import Standing, Visit

# The sampling argument that tells the worker which key a request uses. It holds no secret.
KEY_ARGUMENT = "keyturn_key"


@dataclass(slots=True)
class _Tenant:
    record: str = ""
    record_digest: str = ""
    signed_time: float = 0
    # Forgotten with the engine, so no two engines work under the same key.
    salt: bytes = field(default_factory=secrets.token_bytes, repr=False)
    keys: TenantKeys | None = None
    handle: str | None = None


class Keyring:
    def __init__(self, load_key: Callable[[str, bytes], Awaitable[None]]) -> None:
        self.release_key = ReleaseKey()
        self._load_key = load_key
        self._tenants: dict[str, _Tenant] = {}

    async def receive(self, unverified: Visit) -> Standing:
        """Take a visit's record and time, and its keys if it brings them."""
        visit = unverified.verify()
        proof = visit.proof
        if visit.statement.release_key != self.release_key.public:
            raise stale_statement()
        tenant = self._tenants.setdefault(visit.tenant, _Tenant())
        if proof.record != tenant.record:
            if tenant.record and not visit.record.may_replace(Record.unverified(tenant.record)):
                raise stale_record(tenant.record)
            tenant.record, tenant.record_digest = proof.record, record_digest(proof.record)
            tenant.signed_time = 0  # a new record is how a tenant takes back a wrong clock's time
        tenant.signed_time = max(tenant.signed_time, proof.time)

        if proof.sealed_keys is not None:
            keys = self.release_key.open(proof.sealed_keys, visit.tenant, proof.statement)
            await self._release(tenant, keys)
        return self.standing(visit.tenant)

    async def _release(self, tenant: _Tenant, keys: TenantKeys) -> None:
        if tenant.keys not in (None, keys):
            raise ApiError(409, "keys_differ", "The engine holds other keys for this tenant.")
        tenant.keys = keys
        if tenant.handle is None:  # a repeated release keeps the cache
            working = HKDF(SHA256(), 32, tenant.salt, b"keyturn cache v1").derive(keys.cache_key)
            # The handle follows the key, so that blocks under one key never hit under another.
            handle = hmac.digest(working, b"keyturn handle v1", "sha256").hex()
            await self._load_key(handle, working)
            tenant.handle = handle

    def standing(self, tenant_id: str) -> Standing:
        if (tenant := self._tenants.get(tenant_id)) is None:
            raise key_not_released()
        return Standing(
            record=tenant.record,
            released=tenant.handle is not None,
            signed_time=tenant.signed_time,
            as_of=time.monotonic_ns(),
        )

    def admit(self, tenant_id: str, user: str, checked: str) -> dict[str, object]:
        """The request fields that put a request under its tenant's key, in its user's partition.

        `checked` is the digest of the record against which the gateway checked the token.
        """
        tenant = self._tenants.get(tenant_id)
        if tenant is None or tenant.handle is None:
            raise key_not_released()
        if checked != tenant.record_digest:
            raise stale_record(tenant.record)
        return request_fields(tenant.handle, user)


def request_fields(handle: str, user: str) -> dict[str, object]:
    return {"cache_salt": f"{handle}:{user}", "vllm_xargs": {KEY_ARGUMENT: handle}}
