"""What a tenant does with its key file: onboard, release, and keep its record current."""

import time
from contextlib import suppress
from pathlib import Path

from keyturn.catalogue import Catalogue
from keyturn.client import tokens
from keyturn.client.keyfile import KeyFile, KeyStore
from keyturn.client.levels import Choice, Terms
from keyturn.client.line import Line
from keyturn.client.pasted import signed_in
from keyturn.client.verification import PolicySource, find_policy, reread
from keyturn.client.visitor import Visitor, released
from keyturn.errors import InputError, KeyturnError
from keyturn.protocol.invite import Invite
from keyturn.protocol.record import CLOCK_SKEW_SECONDS, Revocations
from keyturn.protocol.signing import BadSignature
from keyturn.protocol.visit import Receipt
from keyturn_attestation.claims import Sharing

OWN_TOKEN_SECONDS = 3600


class Tenant(Visitor):
    """A visitor with a key file. `url` and `policy` stand in for the ones that it remembers."""

    store: KeyStore

    def __init__(self, name: str, url: str | None = None, policy: Path | None = None) -> None:
        super().__init__(url)
        self.store, self.policy = KeyStore(name), policy

    def onboard(self, invite: str, choice: Choice | None = None) -> Receipt:
        """Safe to run again: the key file is made once, before the appliance hears of it."""
        assert self.url and self.policy
        reread(self.policy)()
        invite = signed_in(invite)
        try:
            claims = Invite.unverified(invite)
        except BadSignature:
            raise InputError("that is no invite code; was all of it copied?") from None

        reinvite = claims.id if claims.account else None
        if not self.store.path.exists():
            self.store.create(KeyFile.generate(self.url, self.policy, reinvite))
        elif reinvite and reinvite != self.store.read().reinvite:
            # Not left to the appliance, whose host could lift the block on a stolen key.
            raise InputError(
                f"this invite is for a new key, and {self.store.path} holds an earlier one. "
                "Move that file away, or onboard under another NAME"
            )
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

    def revoke_credentials(self) -> None:
        """Save the revocation, for the next visit to bring."""
        with suppress(KeyturnError):  # it covers only those that this copy has heard of
            self.visit()
        self.store.update(KeyFile.without_credentials)

    def policy_source(self) -> PolicySource:
        return find_policy(self.policy, self.store.read().policy)

    def _hear(self, theirs: str) -> None:
        def merged(mine: KeyFile) -> KeyFile:
            return mine.with_record(mine.current_record.reconciled(mine.open_record(theirs)))

        try:
            self.store.update(merged)
        except BadSignature:
            raise KeyturnError("the appliance holds a record that this key cannot read") from None
