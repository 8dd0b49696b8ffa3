"""Tenants' visits: registering newcomers, and passing records and sealed keys to the engine."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from keyturn.errors import ApiError, stale_record, stale_statement
from keyturn.gateway.desk import Desk
from keyturn.gateway.state import Account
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
        account = self.desk.state.account(visit.tenant) or self.desk.state.register(
            unverified.identity, self._invite(unverified.invite), visit.proof.record
        )
        if visit.proof.record != account.record:
            self._keep_record(visit, account)
        standing = self.tell_engine(unverified)
        self.desk.access.learn(visit.tenant, standing)
        return Receipt(
            name=account.name,
            plan=account.plan,
            released=standing.released,
            signed_time=standing.signed_time,
            poll_seconds=self.desk.state.tenant_count / POLLS_PER_SECOND,
        )

    def _invite(self, code: str | None) -> Invite:
        if code is None:
            raise ApiError(
                403, "not_onboarded", "This tenant is unknown here. Run `keyturn tenant onboard`."
            )
        try:
            invite = Invite.verify(code, self.desk.operator)
        except BadSignature:
            raise ApiError(
                403, "invalid_invite", "This invite is not from this appliance's operator."
            ) from None
        if invite.exp <= self.desk.clock():
            raise ApiError(403, "invalid_invite", "This invite has expired. Ask for another.")
        return invite

    def _keep_record(self, visit: VerifiedVisit, account: Account) -> None:
        """With the newest record on disk, a crash just after a revocation does not undo it, even
        if the next release comes from a copy of the key file that has not heard of it."""
        with suppress(BadSignature):  # a damaged copy is overwritten
            if not visit.record.may_replace(Record.verify(account.record, account.identity)):
                raise stale_record(account.record)
        try:
            self.desk.state.keep_record(visit.tenant, visit.proof.record)
        except sqlite3.Error:  # a full disk must not block a revocation
            logging.getLogger("keyturn").exception("cannot write to the state folder")
