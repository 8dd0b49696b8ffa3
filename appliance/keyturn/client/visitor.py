"""Visits to an appliance, which bring a tenant's record, and its keys if asked to."""

import threading
import time
from abc import ABC, abstractmethod

from keyturn.client.credential import Credential
from keyturn.client.credential_store import DIVERGED, CredentialStore
from keyturn.client.http import key_changed
from keyturn.client.keeper import Keeper
from keyturn.client.keyfile import ERASED, KeyFile, KeyStore
from keyturn.client.line import Line
from keyturn.client.verification import Attested, PolicySource
from keyturn.errors import ApiError, KeyturnError, Unreachable
from keyturn.protocol.sealing import seal
from keyturn.protocol.visit import Proof, Receipt, Visit

ATTEMPTS = 6


class Visitor(ABC):
    """An attested line that is kept between visits. `url` stands in for the remembered one."""

    store: KeyStore | CredentialStore

    def __init__(self, url: str | None) -> None:
        self.url = url
        self.keeper: Keeper | None = None
        self._line: Line | None = None
        self._visiting = threading.RLock()

    @abstractmethod
    def policy_source(self) -> PolicySource: ...

    @abstractmethod
    def _hear(self, theirs: str) -> None:
        """Take in the record for which the appliance has refused ours."""

    @property
    def erased(self) -> bool:
        return self.store.read().current_record.erased

    def release(self) -> Receipt:
        """Release, unless the tenant turns out to be erased."""
        return self.visit(release=True)

    def visit(self, *, release: bool = False, invite: str | None = None) -> Receipt:
        """Bring both sides to the same record, and release if asked to."""
        with self._visiting:
            for _ in range(ATTEMPTS):
                try:
                    return self._visit(release, invite)
                except ApiError as error:
                    if error.code == "stale_record" and error.record:
                        self._hear(error.record)
                    elif error.code == "stale_statement":
                        self.close()
                    elif error.code == "keys_needed":  # ours has a rotation that is not sent yet
                        release = True
                    else:
                        raise
                except Unreachable as error:
                    self.close()
                    if not key_changed(error):
                        raise
        raise KeyturnError("the appliance keeps restarting or changing its record; try again")

    def close(self) -> None:
        with self._visiting:
            if self._line:
                self._line.close()
            self._line = None

    def _connect(self, *, afresh: bool) -> Line:
        remembered = self.store.read().url
        url, policy = self.url or remembered, self.policy_source()
        current, line = policy(), self._line
        if afresh or not (line and line.url == url and line.attested.holds(current)):
            self.close()
        self._line = self._line or Line(url, policy, self.keeper)
        return self._line

    def _visit(self, release: bool, invite: str | None) -> Receipt:
        line = self._connect(afresh=release)  # keys go out on fresh evidence only
        held = self.store.read()  # only now: it may have been erased while the server stalled
        release = release and self._may_release(held)
        visit = make_visit(held, line.attested, release, invite, time.time())
        return line.ask("/v1/tenant", Receipt, visit)

    def _may_release(self, held: KeyFile | Credential) -> bool:
        return not held.current_record.erased


class Holder(Visitor):
    """A visitor with a credential. It signs no record, so it can only follow the key file."""

    store: CredentialStore

    def __init__(self, store: CredentialStore, url: str | None, policy: PolicySource) -> None:
        super().__init__(url)
        self.store, self._policy = store, policy

    def policy_source(self) -> PolicySource:
        return self._policy

    def _hear(self, theirs: str) -> None:
        self.store.hear(theirs)

    def _may_release(self, held: KeyFile | Credential) -> bool:
        # Either record would undo what only the other holds.
        if self.store.diverged:
            raise KeyturnError(DIVERGED)
        return super()._may_release(held)


def released(receipt: Receipt) -> Receipt:
    """For a release that another copy's erasure may have overruled."""
    if not receipt.released:
        raise KeyturnError(ERASED)
    return receipt


def make_visit(
    held: KeyFile | Credential, attested: Attested, release: bool, invite: str | None, now: float
) -> Visit:
    sealed = None
    if release:
        sealed = seal(held.keys, attested.statement.release_key, held.tenant_id, attested.text)
    proof = Proof(statement=attested.text, record=held.record, time=now, sealed_keys=sealed)
    return Visit(identity=held.public_identity, proof=proof.sign(held.releaser), invite=invite)
