"""Tenants' visits: registering newcomers, and passing records and sealed keys to the engine."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from keyturn.errors import ApiError, stale_record, stale_statement
from keyturn.gateway.desk import Desk
from keyturn.gateway.state import Account, key_blocked
from keyturn.protocol.invite import Invite
from keyturn.protocol.record import Record
from keyturn.protocol.signing import BadSignature
from keyturn.protocol.visit import Receipt, Standing, VerifiedVisit, Visit

# Agents are asked to spread their polls so that all together stay under this rate.
POLLS_PER_SECOND = 200


@dataclass(frozen=True)
class Reception:
    desk: Desk
    tell_engine: Callable[[Visit], Standing]

    def receive(self, unverified: Visit) -> Receipt:
        visit = unverified.verify()
        if visit.statement.tls_certificate != self.desk.tls_certificate:
            raise stale_statement()
        state = self.desk.state
        account = state.account(visit.tenant) or self._register(visit, unverified)
        if visit.proof.record != (held := state.record(visit.tenant)):
            self._keep_record(visit, held, account.identity)
        try:
            standing = self.tell_engine(unverified)
        finally:
            if not state.account(visit.tenant):  # its keys may have overtaken its eviction
                self.desk.departures.see_off(visit.tenant)
                raise self._unknown(visit.tenant)
        self.desk.access.learn(visit.tenant, standing)
        return Receipt(
            name=account.name,
            plan=account.plan,
            released=standing.released,
            signed_time=standing.signed_time,
            poll_seconds=state.tenant_count / POLLS_PER_SECOND,
            suspended=account.suspended,
        )

    def _register(self, visit: VerifiedVisit, sent: Visit) -> Account:
        if sent.invite is None:
            raise self._unknown(visit.tenant)
        invite, state = self._invite(sent.invite), self.desk.state
        with self.desk.departures.lock:
            account = state.account(visit.tenant)
            return account or state.register(sent.identity, invite, visit.proof.record)

    def _unknown(self, tenant: str) -> ApiError:
        if self.desk.state.is_blocked(tenant):
            return key_blocked()
        message = "This tenant is unknown here, or was removed. Run `keyturn tenant onboard`."
        return ApiError(403, "not_onboarded", message)

    def _invite(self, code: str) -> Invite:
        try:
            invite = Invite.verify(code, self.desk.operator)
        except BadSignature:
            raise ApiError(
                403, "invalid_invite", "This invite is not from this appliance's operator."
            ) from None
        if invite.exp <= self.desk.clock():
            raise ApiError(403, "invalid_invite", "This invite has expired. Ask for another.")
        return invite

    def _keep_record(self, visit: VerifiedVisit, held: str, identity: bytes) -> None:
        """With the newest record on disk, a crash just after a revocation does not undo it, even
        if the next release comes from a copy of the key file that has not heard of it."""
        with suppress(BadSignature):  # a damaged copy is overwritten
            if not visit.record.may_replace(Record.verify(held, identity)):
                raise stale_record(held)
        try:
            self.desk.state.keep_record(visit.tenant, visit.proof.record)
        except sqlite3.Error:  # a full disk must not block a revocation
            logging.getLogger("keyturn").exception("cannot write to the state folder")
