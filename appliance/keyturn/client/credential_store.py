"""Where credentials come from, and the newest record that each has heard of."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from keyturn.client.credential import PREFIX, Credential, age, parse
from keyturn.errors import InputError, KeyturnError
from keyturn.files import expand, home, read_json, read_text, write_json
from keyturn.protocol.record import MAX_LINEAGE, Record
from keyturn.protocol.signing import BadSignature
from keyturn_attestation.claims import Document

TEXT_VARIABLE, FILE_VARIABLE = "KEYTURN_CREDENTIAL", "KEYTURN_CREDENTIAL_FILE"
REVOKED = "this credential is revoked; export a new one with the key file"
DIVERGED = (
    "copies of the key file have signed records that differ, which a credential cannot merge; "
    "run `keyturn tenant status` with each copy"
)
MAX_PATH_LENGTH = 512  # any credential is longer

Source = Callable[[], dict[str, Credential]]

_verified = lru_cache(maxsize=1024)(Record.verify)


class Heard(Document):
    """On disk, and no secret. There are several records only while they have diverged."""

    version: Literal[1] = 1
    records: list[str]


class CredentialStore:
    """One tenant's credential. Its source is only read, again at each use."""

    def __init__(self, tenant_id: str, source: Source) -> None:
        self.tenant_id, self._source = tenant_id, source
        self.name, self.identity = self._exported.name, self._exported.public_identity
        self._path = _place_for(tenant_id)
        self._known: set[str] = set()
        self._newest(self._exported.record)

    def read(self) -> Credential:
        """The credential, with the newest record that it knows."""
        credential = self._exported
        mine, newest = credential.current_record, self._newest(credential.record)
        if any(r.revocations.credentials > mine.revocations.credentials for r in newest.values()):
            raise KeyturnError(REVOKED)
        later = (text for text, record in newest.items() if _follows(record, mine))
        return credential.model_copy(update={"record": next(later, credential.record)})

    def hear(self, signed: str) -> None:
        """Take the record for which the appliance has refused ours."""
        before = self.read().record
        try:
            _verified(signed, self.identity)
        except BadSignature:
            raise KeyturnError("the appliance holds a record that this key cannot read") from None
        self._newest(signed)
        if self.read().record == before:
            raise KeyturnError(DIVERGED)

    @property
    def diverged(self) -> bool:
        return len(self._newest()) > 1

    @property
    def _exported(self) -> Credential:
        if credential := self._source().get(self.tenant_id):
            return credential
        raise InputError(f"{self.name}'s credential is gone; a restart takes up another tenant's")

    def _newest(self, *more: str) -> dict[str, Record]:
        """The known records that no other replaces. Threads and processes may do this at once,
        since a record is dropped only for a newer one, and the file is put right each time."""
        stored = self._stored()
        self._known.update(stored, more)
        known = {text: _verified(text, self.identity) for text in sorted(self._known)}
        newest = {
            text: record
            for text, record in known.items()
            if not any(other != record and _follows(other, record) for other in known.values())
        }
        self._known -= known.keys() - newest.keys()
        if self._path and list(newest) != stored:
            with suppress(OSError):  # with no writable home, memory has to do
                write_json(self._path, Heard(records=list(newest)), replace=True)
        return newest

    def _stored(self) -> list[str]:
        if not (self._path and os.access(self._path, os.R_OK)):
            return []
        records = read_json(self._path, Heard).records
        try:
            for text in records:
                _verified(text, self.identity)
        except BadSignature:
            raise InputError(f"{self._path} is damaged: this tenant did not sign it") from None
        return records


def _follows(newer: Record, older: Record) -> bool:
    """An exported record falls out of a lineage after two months of daily rotations. Then all the
    later changes overrule any of its own, but for a revocation or an erasure."""
    rotated = newer.generation > older.generation and not older.erased
    if rotated and len(newer.lineage) == MAX_LINEAGE:
        older = older.model_copy(update={"lineage": []})
    if len(newer.choices) == MAX_LINEAGE and newer.number - older.number >= MAX_LINEAGE:
        older = older.model_copy(update={"choices": []})
    return newer.may_replace(older)


def _place_for(tenant_id: str) -> Path | None:
    with suppress(RuntimeError):  # a container's user may have no home
        if (folder := home()).is_absolute():
            return folder / "records" / f"{tenant_id}.json"
    return None


def find_credentials(
    text: str | None = None, files: Sequence[str | os.PathLike[str]] = ()
) -> list[CredentialStore]:
    """Those that are given, or else those in the environment."""
    text_origin, file_origin = "`credential`", "the credential file's name"
    if text is None and not files:
        text, text_origin = os.environ.get(TEXT_VARIABLE, "").strip() or None, TEXT_VARIABLE
        file, file_origin = os.environ.get(FILE_VARIABLE, "").strip(), FILE_VARIABLE
        files = [file] if file else []
    sources = [_file_source(file, file_origin) for file in files]
    if text is not None:
        sources.append(partial(parse, text, text_origin))
    offers = [(credential, source) for source in sources for credential in source().values()]
    latest = {each.tenant_id: source for each, source in sorted(offers, key=lambda o: age(o[0]))}
    return [CredentialStore(*pair) for pair in latest.items()]


def _file_source(file: str | os.PathLike[str], origin: str) -> Source:
    path = expand(file).absolute()  # not resolved: Kubernetes swaps the links
    # Errors quote a path.
    if len(str(path)) > MAX_PATH_LENGTH or f"{PREFIX}v" in str(path):
        raise InputError(f"{origin} is no path; a credential itself goes in {TEXT_VARIABLE}")
    if path.is_file():
        return lambda: parse(read_text(path), str(path))
    return partial(parse, read_text(path), str(path))  # a pipe can be read only once
