"""The release policy: which appliances a tenant trusts with its keys and prompts."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from keyturn_attestation.claims import CacheMode, Check, Claims, Document, Roots


def _spelled(pattern: str, description: str) -> AfterValidator:
    def normalise(text: str) -> str:
        pin = text.strip().lower()
        if not re.fullmatch(pattern, pin):
            raise ValueError(f"should be {description}")
        return pin

    return AfterValidator(normalise)


Image = Annotated[str, _spelled("[0-9a-f]{96}", "a launch measurement of 96 hex digits")]
Model = Annotated[
    str,
    _spelled(r"sha256:[0-9a-f]{64}\+names:[0-9a-f]{32}", "sha256:<64 hex>+names:<32 hex>"),
]
Operator = Annotated[str, _spelled("ed25519:[0-9a-f]{64}", "ed25519: and 64 hex digits")]
Settings = Annotated[str, _spelled("sha256:[0-9a-f]{64}", "sha256: and 64 hex digits")]
Fingerprint = Annotated[str, _spelled("[0-9a-f]{64}", "a fingerprint of 64 hex digits")]


class SimulatedRoots(Document):
    amd_roots: list[Fingerprint] = Field(min_length=1)
    nvidia_roots: list[Fingerprint] = Field(min_length=1)

    @property
    def roots(self) -> Roots:
        return Roots(frozenset(self.amd_roots), frozenset(self.nvidia_roots), simulated=True)


class ReleasePolicy(Document):
    """Agents release to whatever a policy leaves open, so the three main pins have no default."""

    version: Literal[1] = 1
    images: list[Image] = Field(min_length=1)
    models: list[Model] = Field(min_length=1)
    operators: list[Operator] = Field(min_length=1)
    cache_modes: list[CacheMode] = Field(default=["sealed"], min_length=1)
    settings: list[Settings] | None = Field(default=None, min_length=1)
    simulated: SimulatedRoots | None = None

    def check(self, claims: Claims) -> list[Check]:
        cpu, statement = claims.cpu, claims.statement
        modes = sorted({*self.cache_modes, "sealed"})  # a sealed cache is rotated too
        return [
            _one_of("debugging", _state(cpu.debug), ["off"]),
            _one_of("migration agent", _state(cpu.migration_agent), ["off"]),
            _one_of("privilege level", f"VMPL {cpu.vmpl}", ["VMPL 0"]),
            _one_of("image", cpu.measurement, self.images),
            _one_of("model", statement.model, self.models),
            _one_of("operator", statement.operator, self.operators),
            _one_of("cache mode", statement.cache_mode, modes),
            _one_of("settings", statement.settings, self.settings)
            if self.settings
            else Check("settings", None, f"not pinned; found {statement.settings}"),
        ]


def _state(allowed: bool) -> str:
    return "allowed" if allowed else "off"


def _one_of(name: str, found: str, accepted: Sequence[str]) -> Check:
    if found in accepted:
        return Check(name, True, found)
    return Check(name, False, f"expected {' or '.join(accepted)}, found {found}")
