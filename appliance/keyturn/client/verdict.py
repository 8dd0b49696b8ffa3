from dataclasses import dataclass
from typing import Self

from keyturn_attestation.claims import Check, Document
from keyturn_attestation.evidence import Evidence


@dataclass(frozen=True)
class Verdict:
    """Without claims nothing is accepted, even if no check has failed."""

    checks: list[Check]
    claims: Document | None = None
    evidence: Evidence | None = None

    @classmethod
    def failed(cls, name: str, detail: str) -> Self:
        return cls([Check(name, False, detail)])

    @property
    def reasons(self) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in self.checks if check.passed is False]

    @property
    def accepted(self) -> bool:
        return self.claims is not None and not self.reasons
