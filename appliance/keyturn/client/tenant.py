"""A tenant's visits to its appliance: to onboard, to release, and to keep its record current."""

import time
from pathlib import Path

import httpx2

from keyturn.client.http import TIMEOUT, api_error, connect, key_changed, pinned_context, reaching
from keyturn.client.keeper import Keeper
from keyturn.client.keyfile import ERASED, KeyFile, KeyStore
from keyturn.client.transport import Channel
from keyturn.client.verification import Attested, attest, reread
from keyturn.errors import ApiError, InputError, KeyturnError, Unreachable
from keyturn.protocol.invite import Invite
from keyturn.protocol.record import CLOCK_SKEW_SECONDS, Revocations
from keyturn.protocol.sealing import seal
from keyturn.protocol.signing import BadSignature, public_key
from keyturn.protocol.visit import Proof, Receipt, Visit
from keyturn_policies.sharing import Level

ATTEMPTS = 6


class Tenant:
    """A key file, and an attested channel to its appliance that is kept between visits.

    `url` and `policy` stand in for the ones that the key file remembers.
    """

    def __init__(self, name: str, url: str | None = None, policy: Path | None = None) -> None:
        self.store, self.url, self.policy = KeyStore(name), url, policy
        self._channel: Channel[httpx2.Client] | None = None
        self.keeper: Keeper | None = None

    def onboard(self, invite: str, sharing: Level) -> Receipt:
        """Safe to run again: the key file is made once, before the appliance hears of it."""
        assert self.url and self.policy
        reread(self.policy)()
        invite = "".join(invite.split())  # mail wraps long lines
        try:
            Invite.unverified(invite)
        except BadSignature:
            raise InputError("that is no invite code; was all of it copied?") from None
        if sharing != "private":
            raise KeyturnError(f"this release shares nothing, so it has no `{sharing}` level")

        if not self.store.path.exists():
            self.store.create(KeyFile.generate(self.url, self.policy, sharing))
        receipt = self.start(invite)
        place = {"url": self.url, "policy": str(self.policy)}
        self.store.update(lambda key_file: key_file.model_copy(update=place))
        return receipt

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
        if self._channel:
            self._channel.client.close()
        self._channel = None

    def _visit(self, release: bool, invite: str | None) -> Receipt:
        key_file = self.store.read()
        url, policy = self.url or key_file.url, reread(self.policy or key_file.policy)
        current = policy()
        # Keys go out on fresh evidence only.
        if release or not (self._channel and self._channel.attested.holds(current)):
            self.close()
        if self._channel is None:
            attested = attest(url, policy, self.keeper)
            context = pinned_context(attested.statement.tls_certificate)
            client = connect(httpx2.Client, verify=context, timeout=TIMEOUT)
            self._channel = Channel(attested, client)
            key_file = self.store.read()  # it may have been erased while the server stalled
        release = release and not key_file.current_record.erased
        visit = make_visit(key_file, self._channel.attested, release, invite, time.time())
        with reaching(url):
            response = self._channel.client.post(
                f"{url}/v1/tenant",
                content=visit.model_dump_json(),
                # Thousands of idle agents must not each hold one of the gateway's connections.
                headers={"content-type": "application/json", "connection": "close"},
            )
        if response.status_code != 200:
            raise api_error(response.status_code, response.content)
        return Receipt.model_validate_json(response.content, extra="ignore")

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
