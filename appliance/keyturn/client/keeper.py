"""Evidence that an agent or a proxy keeps for an auditor."""

import math
import os
import time
from datetime import UTC, datetime
from pathlib import Path

from keyturn.errors import AttestationRefused, InputError
from keyturn.files import expand, private_folder, write_json
from keyturn_attestation.evidence import Evidence

REPEAT_SECONDS = 3600


class Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder = expand(folder).absolute()
        self._last: dict[bool, tuple[str, float]] = {}
        try:
            writable = os.access(private_folder(self._folder), os.W_OK)
        except OSError:
            writable = False
        if not writable:
            raise InputError(f"evidence cannot be kept in {folder}: it is no writable folder")

    def keep(self, evidence: Evidence, accepted: bool) -> None:
        """Each accepted statement is kept. Repeats and refusals must not fill the disk."""
        subject = evidence.statement if accepted else ""
        last_subject, last_time = self._last.get(accepted, ("", -math.inf))
        if subject == last_subject and 0 <= time.time() - last_time < REPEAT_SECONDS:
            return
        verdict = "accepted" if accepted else "refused"
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}Z-{verdict}-{evidence.challenge.hex()[:8]}.json"
        try:
            write_json(self._folder / name, evidence)
        except (OSError, InputError) as error:
            raise AttestationRefused([f"keeping the evidence: {error}"]) from None
        self._last[accepted] = subject, time.time()
