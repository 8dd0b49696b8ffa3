"""Tenants' records and keys, which live in the engine's memory and nowhere else."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from keyturn.engine.working_key import Core, WorkingKey
from keyturn.errors import ApiError, key_erased, key_not_released, stale_record, stale_statement
from keyturn.protocol.holdings import NONE, Holdings
from keyturn.protocol.record import Record, record_digest
from keyturn.protocol.sealing import ReleaseKey, TenantKeys
from keyturn.protocol.visit import Standing, VerifiedVisit, Visit
from keyturn_attestation.claims import Sharing
from keyturn_policies.sharing import PRIVATE, Member


@dataclass(slots=True)
class _Tenant:
    record: str = ""
    record_digest: str = ""
    generation: int = 0
    erased: bool = False
    credentials: int = 0
    signed_time: float = 0
    lasting_keys: bytes = b""  # the storage keys, then the sharing seed
    member: Member = PRIVATE
    working: WorkingKey | None = None
    retired: tuple[WorkingKey, ...] = ()  # until the worker has dropped them
    adapters: Holdings = NONE
    model: str = ""  # the digest in the statement to which it released


@dataclass(frozen=True)
class Holder:
    """What it takes to open a tenant's adapters."""

    tenant: str
    storage_keys: list[bytes] = field(repr=False)  # the first names files, and the last writes them
    adapters: Holdings
    model: str


class Keyring:
    def __init__(self, core: Core, offered: Sharing) -> None:
        self.release_key = ReleaseKey()
        self._core, self._offered = core, offered
        self._visiting = WeakValueDictionary[str, asyncio.Lock]()
        self._tenants: dict[str, _Tenant] = {}
        # Told of a tenant whose record has changed, or whose keys have come or gone.
        self.on_change: Callable[[str], Awaitable[None]] = lambda _: asyncio.sleep(0)

    async def receive(self, unverified: Visit) -> Standing:
        """Take a visit's record and time, and its keys if it brings them.

        Once this returns, the worker has no key of an earlier generation.
        """
        visit = unverified.verify()
        if visit.statement.release_key != self.release_key.public:
            raise stale_statement()
        tenant = self._tenants.setdefault(visit.tenant, _Tenant())
        async with self._visiting.setdefault(visit.tenant, asyncio.Lock()):
            _check_record(tenant, visit)
            before, keys = tenant.record, self._open_keys(tenant, visit)
            await self._take(tenant, visit, keys)
            await _withdraw_retired(tenant)
            if keys or tenant.record != before:
                await self.on_change(visit.tenant)
            return self.standing(visit.tenant)

    async def evict(self, tenant_id: str) -> None:
        """Drop a tenant's keys and cache. Its record stays, so that none older can follow."""
        if tenant := self._tenants.get(tenant_id):
            async with self._visiting.setdefault(tenant_id, asyncio.Lock()):
                if tenant.working:
                    tenant.retired += (tenant.working,)
                tenant.lasting_keys, tenant.working = b"", None
                await _withdraw_retired(tenant)
                await self.on_change(tenant_id)

    def _open_keys(self, tenant: _Tenant, visit: VerifiedVisit) -> TenantKeys | None:
        proof, record = visit.proof, visit.record
        if proof.sealed_keys is None:
            # Taking a rotation without its key would leave the tenant's requests with none.
            if tenant.working and record.generation != tenant.generation and not record.erased:
                raise ApiError(409, "keys_needed", "A rotation must bring its new key.")
            return None
        if record.erased:
            raise ApiError(409, "tenant_erased", "An erased tenant's record takes no keys.")
        keys = self.release_key.open(proof.sealed_keys, visit.tenant, proof.statement)
        # Each copy of a key file draws its own cache key, and shares the others. Keys from a
        # credential that is now revoked may be a thief's, and give way.
        settled = tenant.lasting_keys and tenant.credentials == record.revocations.credentials
        if settled and tenant.lasting_keys != _lasting(keys):
            raise ApiError(409, "keys_differ", "The engine holds other keys for this tenant.")
        return keys

    async def _take(self, tenant: _Tenant, visit: VerifiedVisit, keys: TenantKeys | None) -> None:
        proof, record = visit.proof, visit.record
        # A repeated release keeps the working key, and so the cache.
        if tenant.working is None or record.generation != tenant.generation:
            working = await WorkingKey.load(self._core, keys.cache_key) if keys else None
            # Nothing is awaited from here on, so a request finds the old state or the new.
            if tenant.working:
                tenant.retired += (tenant.working,)
            tenant.lasting_keys, tenant.working = _lasting(keys) if keys else b"", working
            tenant.model = sys.intern(visit.statement.model)
        if tenant.lasting_keys:
            terms = record.sharing, record.accepted, self._offered
            tenant.member = Member.of(visit.tenant, tenant.lasting_keys[-32:], *terms)
        if proof.record != tenant.record:
            tenant.record, tenant.record_digest = proof.record, record_digest(proof.record)
            tenant.generation, tenant.erased = record.generation, record.erased
            tenant.credentials, tenant.adapters = record.revocations.credentials, record.adapters
            tenant.signed_time = 0  # a new record is how a tenant takes back a wrong clock's time
        tenant.signed_time = max(tenant.signed_time, proof.time)

    def standing(self, tenant_id: str) -> Standing:
        tenant = self._tenants.get(tenant_id)
        if tenant is None or not tenant.record:
            raise key_not_released()
        return Standing(
            record=tenant.record,
            released=tenant.working is not None,
            signed_time=tenant.signed_time,
            as_of=time.monotonic_ns(),
        )

    def admit(self, tenant_id: str, checked: str) -> tuple[WorkingKey, Member]:
        """The tenant's key, and what it shares.

        `checked` is the digest of the record against which the gateway checked the token.
        """
        tenant, working = self._released(tenant_id)
        if checked != tenant.record_digest:
            raise stale_record(tenant.record)
        return working, tenant.member

    def holder(self, tenant_id: str) -> Holder:
        tenant, _ = self._released(tenant_id)
        keys = [tenant.lasting_keys[at : at + 32] for at in range(0, len(tenant.lasting_keys), 32)]
        return Holder(tenant_id, keys[:-1], tenant.adapters, tenant.model)

    def holdings(self, tenant_id: str) -> tuple[Holdings, bool, bool]:
        """Its adapters, whether it has released, and whether it is erased."""
        tenant = self._tenants[tenant_id]
        return tenant.adapters, tenant.working is not None, tenant.erased

    def _released(self, tenant_id: str) -> tuple[_Tenant, WorkingKey]:
        tenant = self._tenants.get(tenant_id)
        if tenant is None or tenant.working is None:
            raise key_erased() if tenant and tenant.erased else key_not_released()
        return tenant, tenant.working


async def _withdraw_retired(tenant: _Tenant) -> None:
    while tenant.retired:
        await tenant.retired[-1].withdraw()
        tenant.retired = tenant.retired[:-1]


def _check_record(tenant: _Tenant, visit: VerifiedVisit) -> None:
    changed = tenant.record and tenant.record != visit.proof.record
    if changed and not visit.record.may_replace(Record.unverified(tenant.record)):
        raise stale_record(tenant.record)


def _lasting(keys: TenantKeys) -> bytes:
    return b"".join([keys.storage_key, *keys.later_storage_keys, keys.sharing_seed])
