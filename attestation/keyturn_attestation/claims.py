"""What evidence says once it is verified. A policy decides on these types alone."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

CacheMode = Literal["sealed", "rotated"]


class Document(BaseModel):
    """JSON that is signed, sent or stored: no unknown field, no coercion, bytes as base64."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        hide_input_in_errors=True,
        defer_build=True,
    )


class Sharing(Document):
    """The most that the appliance may share between tenants. The defaults share nothing."""

    catalogue: str | None = None
    pool_q: float = 0.0


class Statement(Document):
    """Everything that bears on a tenant's secrecy, as the attester vouches for it."""

    version: Literal[1] = 1
    tls_certificate: bytes
    release_key: bytes
    model: str
    model_name: str
    settings: str
    cache_mode: CacheMode
    sharing: Sharing
    operator: str


class CpuClaims(Document):
    platform: Literal["snp"] = "snp"
    measurement: str
    chip_id: str
    debug: bool
    migration_agent: bool
    vmpl: int


class GpuClaims(Document):
    driver: str
    vbios: str


class Claims(Document):
    simulated: bool
    statement: Statement
    cpu: CpuClaims
    gpu: GpuClaims


@dataclass(frozen=True)
class Check:
    """One fact, and whether it held. `passed` is None where the check could not apply."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class Roots:
    """SHA-256 fingerprints of the certificates that chains must end in."""

    amd: frozenset[str]
    nvidia: frozenset[str]
    simulated: bool
