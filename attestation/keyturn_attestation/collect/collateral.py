"""Adding the vendors' collateral to bare evidence, and keeping it fresh."""

import logging
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, cast

from keyturn_attestation.claims import Document, Roots
from keyturn_attestation.collect.amd import Chip
from keyturn_attestation.collect.intel import Platform
from keyturn_attestation.collect.nvidia import Gpu
from keyturn_attestation.collect.services import Services
from keyturn_attestation.collect.sources import CollateralSettings
from keyturn_attestation.collect.store import Store, save
from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.evidence import CpuEvidence, GpuEvidence, TdxEvidence

CHECK_SECONDS = 30
MAX_SUBJECTS = 32  # the host can keep changing the TCB that it reports
NEEDS_FILE = "needs.json"


log = logging.getLogger("keyturn")


class Needs(Document):
    """Bare reports, from which a connected machine can tell what to fetch. None is secret."""

    version: Literal[1] = 1
    parts: list[CpuEvidence | GpuEvidence]


@dataclass
class _Subject:
    bare: CpuEvidence | GpuEvidence
    fields: dict[str, object] | None = None  # replaced whole, so that its pieces go together


class Collateral:
    def __init__(self, settings: CollateralSettings, cache: Path, roots: Roots) -> None:
        self.roots = roots
        self._needs_file = settings.folder and cache / NEEDS_FILE
        services = None if settings.folder else Services(settings)
        self._store = Store(settings.folder or cache, services)
        self._subjects: dict[Hashable, _Subject] = {}
        self._store_lock = threading.Lock()

    @property
    def troubles(self) -> list[str]:
        """What could not be refreshed or saved, though a current copy is at hand."""
        return list(dict.fromkeys(filter(None, self._store.troubles.values())))

    def complete[Part: CpuEvidence | GpuEvidence](self, bare: Part) -> Part:
        """It waits for a vendor only the first time that it meets a chip, TCB or driver."""
        identity = _needs_of(bare).identity
        subject = self._subjects.get(identity)
        if subject is None or subject.fields is None:
            with self._store_lock:
                subject = self._subjects[identity] = _Subject(bare)
                if len(self._subjects) > MAX_SUBJECTS:
                    del self._subjects[next(iter(self._subjects))]
                self._first_gather(subject)
        return cast(Part, bare.model_copy(update=subject.fields))

    def refresh(self) -> list[str]:
        """Renews what is due, and returns the failures. Meanwhile the old stays in use."""
        failures = []
        with self._store_lock:
            for subject in self._subjects.values():
                try:
                    self._gather(subject)
                except CollectionFailed as error:
                    failures.append(str(error))
        return failures

    def keep_fresh(self) -> NoReturn:
        logged: list[str] = []
        while True:
            time.sleep(CHECK_SECONDS)
            try:
                failures = self.refresh()
            except Exception as error:  # if this thread ended, all would expire in silence
                failures = [repr(error)]
            for failure in set(failures).difference(logged):
                log.error("cannot renew collateral: %s", failure)
            logged = failures

    def _first_gather(self, subject: _Subject) -> None:
        advice = "; with no route to the vendor, set HTTPS_PROXY, or a folder under [collateral]"
        if self._needs_file:
            needs = Needs(parts=[each.bare for each in self._subjects.values()])
            try:
                save(self._needs_file, needs.model_dump_json().encode())
                advice = (
                    f"; take {self._needs_file} to a connected machine, "
                    f"and run `keyturn collateral {NEEDS_FILE} FOLDER` there"
                )
            except CollectionFailed as error:
                advice = f"; {error}"
        try:
            self._gather(subject)
        except CollectionFailed as error:
            raise CollectionFailed(f"{error}{advice}") from None

    def _gather(self, subject: _Subject) -> None:
        subject.fields = _needs_of(subject.bare).gather(self._store, self.roots)


def _needs_of(bare: CpuEvidence | GpuEvidence) -> Chip | Platform | Gpu:
    try:
        if isinstance(bare, GpuEvidence):
            return Gpu(bare)
        return Platform(bare) if isinstance(bare, TdxEvidence) else Chip(bare)
    except InvalidEvidence as error:
        raise CollectionFailed(f"the hardware gave an unusable report: {error}") from None
