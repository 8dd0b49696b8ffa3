"""A tenant's visits to its appliance: to onboard, to release, and to keep its record current."""

import time
from pathlib import Path

from keyturn.catalogue import Catalogue
from keyturn.client import tokens
from keyturn.client.http import key_changed
from keyturn.client.keeper import Keeper
from keyturn.client.keyfile import ERASED, KeyFile, KeyStore
from keyturn.client.levels import Choice, Terms
from keyturn.client.line import Line
from keyturn.client.verification import Attested, reread
from keyturn.errors import ApiError, InputError, KeyturnError, Unreachable
from keyturn.protocol.invite import Invite
from keyturn.protocol.record import CLOCK_SKEW_SECONDS, Revocations
from keyturn.protocol.sealing import seal
from keyturn.protocol.signing import BadSignature, public_key
from keyturn.protocol.visit import Proof, Receipt, Visit
from keyturn_attestation.claims import Sharing

ATTEMPTS = 6
OWN_TOKEN_SECONDS = 3600


class Tenant:
    """A key file, and an attested line to its appliance that is kept between visits.

    `url` and `policy` stand in for the ones that the key file remembers.
    """

    def __init__(self, name: str, url: str | None = None, policy: Path | None = None) -> None:
        self.store, self.url, self.policy = KeyStore(name), url, policy
        self._line: Line | None = None
        self.keeper: Keeper | None = None

    def onboard(self, invite: str, choice: Choice | None = None) -> Receipt:
        """Safe to run again: the key file is made once, before the appliance hears of it."""
        assert self.url and self.policy
        reread(self.policy)()
        invite = "".join(invite.split())  # mail wraps long lines
        try:
            Invite.unverified(invite)
        except BadSignature:
            raise InputError("that is no invite code; was all of it copied?") from None

        if not self.store.path.exists():
            self.store.create(KeyFile.generate(self.url, self.policy))
        elif choice and choice.level == "private":
            self.choose(choice)
        receipt = self.start(invite)
        place = {"url": self.url, "policy": str(self.policy)}
        self.store.update(lambda key_file: key_file.model_copy(update=place))
        if choice and choice.level != "private":
            self.choose(choice)
            receipt = self.visit()
        return receipt

    def choose(self, choice: Choice) -> None:
        """Save a level, for the next visit to bring. `private` needs no appliance."""
        offered = Sharing()
        if choice.level != "private":
            self.visit()  # a choice overrules only those that this copy has heard of
            offered = self.terms.offered
        self.store.update(lambda k: k.with_record(choice.applied(k.current_record, offered)))

    def as_owner(self) -> tuple[Line, str]:
        """A line to the appliance, and a token for the routes that applications may not call."""
        self.visit()  # after a restart, tokens count only once the engine has the record
        key_file = self.store.read()
        token = tokens.issue(key_file, None, OWN_TOKEN_SECONDS).model_copy(update={"owner": True})
        return self._connect(afresh=False), token.sign(key_file.identity)

    def catalogue(self) -> Catalogue:
        line, token = self.as_owner()
        catalogue = line.ask("/v1/catalogue", Catalogue, token=token)
        if catalogue.digest != line.attested.statement.sharing.catalogue:
            raise KeyturnError("the appliance sent another catalogue than its statement names")
        return catalogue

    @property
    def terms(self) -> Terms:
        """As of the last visit."""
        assert self._line
        return Terms(self.store.read().current_record, self._line.attested.statement.sharing)

    @property
    def erased(self) -> bool:
        return self.store.read().current_record.erased

    def start(self, invite: str | None = None) -> Receipt:
        """Release at a person's word, which alone ends an erasure."""
        receipt = self.release(invite)
        if not receipt.released:
            self.store.update(KeyFile.revived)
            receipt = self.release()
        return released(receipt)

    def release(self, invite: str | None = None) -> Receipt:
        """Release, unless the tenant turns out to be erased.

        Also takes back a time that a wrong clock has signed, which would expire every token.
        """
        receipt = self.visit(release=True, invite=invite)
        if receipt.signed_time > time.time() + CLOCK_SKEW_SECONDS:
            self.store.update(lambda k: k.with_record(k.current_record.revoking(Revocations())))
            receipt = self.visit()
        return receipt

    def visit(self, *, release: bool = False, invite: str | None = None) -> Receipt:
        """Bring the appliance and the key file to the same record, and release if asked to."""
        for _ in range(ATTEMPTS):
            try:
                return self._visit(release, invite)
            except ApiError as error:
                if error.code == "stale_record" and error.record:
                    self._reconcile(error.record)
                elif error.code == "stale_statement":
                    self.close()
                elif error.code == "keys_needed":  # the file holds a rotation that is not sent yet
                    release = True
                else:
                    raise
            except Unreachable as error:
                self.close()
                if not key_changed(error):
                    raise
        raise KeyturnError("the appliance keeps restarting or changing its record; try again")

    def close(self) -> None:
        if self._line:
            self._line.close()
        self._line = None

    def _connect(self, *, afresh: bool) -> Line:
        key_file = self.store.read()
        url, policy = self.url or key_file.url, reread(self.policy or key_file.policy)
        current, line = policy(), self._line
        if afresh or not (line and line.url == url and line.attested.holds(current)):
            self.close()
        self._line = self._line or Line(url, policy, self.keeper)
        return self._line

    def _visit(self, release: bool, invite: str | None) -> Receipt:
        line = self._connect(afresh=release)  # keys go out on fresh evidence only
        key_file = self.store.read()  # only now: it may have been erased while the server stalled
        release = release and not key_file.current_record.erased
        visit = make_visit(key_file, line.attested, release, invite, time.time())
        return line.ask("/v1/tenant", Receipt, visit)

    def _reconcile(self, theirs: str) -> None:
        def merged(mine: KeyFile) -> KeyFile:
            return mine.with_record(mine.current_record.reconciled(mine.open_record(theirs)))

        try:
            self.store.update(merged)
        except BadSignature:
            raise KeyturnError("the appliance holds a record that this key cannot read") from None


def released(receipt: Receipt) -> Receipt:
    """For a release that another copy's erasure may have overruled."""
    if not receipt.released:
        raise KeyturnError(ERASED)
    return receipt


def make_visit(
    key_file: KeyFile, attested: Attested, release: bool, invite: str | None, now: float
) -> Visit:
    sealed = None
    if release:
        release_key = attested.statement.release_key
        sealed = seal(key_file.keys, release_key, key_file.tenant_id, attested.text)
    proof = Proof(statement=attested.text, record=key_file.record, time=now, sealed_keys=sealed)
    return Visit(
        identity=public_key(key_file.identity), proof=proof.sign(key_file.releaser), invite=invite
    )
