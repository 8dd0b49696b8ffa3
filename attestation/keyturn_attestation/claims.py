"""What evidence says once it is verified. A policy decides on these types alone."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

CacheMode = Literal["sealed", "rotated"]
Platform = Literal["snp", "tdx", "azure"]
Product = Literal["milan", "genoa", "turin"]
# Within a product, each of these numbers its microcode apart. Siena stands for Bergamo too.
Processor = Literal["milan", "milan-x", "genoa", "genoa-x", "siena", "turin", "turin-dense"]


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


class GpuMode(Document):
    """The driver's unsigned answers, which count because the measured attester asks for them."""

    confidential: bool
    developer_tools: bool
    production: bool
    plain_links: bool  # protected PCIe mode, in which GPUs talk to each other in the clear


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
    gpu_mode: GpuMode | None = None


class SnpClaims(Document):
    platform: Literal["snp"] = "snp"
    version: int
    product: Product
    processor: Processor
    guest_svn: int
    signer: Literal["vcek", "vlek"]
    measurement: str
    report_data: str
    chip_id: str
    id_key: str
    family_id: str
    image_id: str
    debug: bool
    migration_agent: bool
    vmpl: int
    alias_check: bool
    tcb: dict[str, dict[str, int]]  # reported, committed, launch and current, by component
    mitigations: dict[str, int]  # launch and current; zero before report version 5

    @property
    def registers(self) -> dict[str, str]:
        return {"measurement": self.measurement}


class TdxClaims(Document):
    """A TD that the host can debug, profile or migrate yields none."""

    platform: Literal["tdx"] = "tdx"
    version: int
    fmspc: str
    status: str
    evaluation: int  # the number of the TCB evaluation that gave the status
    advisories: list[str]
    registers: dict[str, str]  # mrtd and rtmr0 to rtmr3
    report_data: str


class AzureClaims(Document):
    platform: Literal["azure"] = "azure"
    snp: SnpClaims  # its measurement is the paravisor's
    registers: dict[str, str]  # pcr0 to pcr23, of the SHA-256 bank
    nonce: str


CpuClaims = SnpClaims | TdxClaims | AzureClaims


class GpuClaims(Document):
    architecture: Literal["hopper", "blackwell"]
    driver: str
    vbios: str
    plain_links: bool  # the report shows protected PCIe mode, or an unknown one


# For each platform: the registers that an image must pin, those that it may, and their hex digits.
REGISTERS: dict[Platform, tuple[list[str], list[str], int]] = {
    "snp": (["measurement"], [], 96),
    "tdx": (["mrtd", "rtmr0", "rtmr1", "rtmr2", "rtmr3"], [], 96),
    # Without changing PCR 4 or 11, a host can add UEFI drivers, kernel arguments and credentials.
    "azure": ([f"pcr{n}" for n in (2, 4, 9, 11, 12, 13)], [f"pcr{n}" for n in range(24)], 64),
}


def platform_of(image: dict[str, str]) -> Platform:
    for platform, (required, optional, _) in REGISTERS.items():
        if image.keys() & {*required, *optional}:
            return platform
    raise ValueError("should pin a measurement, or mrtd and RTMRs, or PCRs")


def _complete(typed: dict[str, str]) -> dict[str, str]:
    image = {name.lower(): value.strip().lower() for name, value in typed.items()}
    if len(image) < len(typed):
        raise ValueError("names a register twice")
    required, optional, digits = REGISTERS[platform_of(image)]
    if missing := [name for name in required if name not in image]:
        raise ValueError(f"should also pin {', '.join(missing)}")
    for name, value in image.items():
        if name not in required + optional:
            raise ValueError(f"{name[:80]} does not go with {required[0]}")
        if not re.fullmatch(f"[0-9a-f]{{{digits}}}", value):
            raise ValueError(f"{name} should have {digits} hex digits")
    return image


def _launch_measurement(value: Any) -> Any:
    return {"measurement": value} if isinstance(value, str) else value


def _version(text: str) -> str:
    version = text.strip().lower().removeprefix("v")
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}", version):
        raise ValueError("should be up to four numbers with dots between them, such as 1.2.0")
    return version


def version_order(version: str) -> list[int]:
    return [*map(int, version.split(".")), 0, 0, 0][:4]


# Register names and their values. A string alone is an SEV-SNP launch measurement.
Image = Annotated[dict[str, str], BeforeValidator(_launch_measurement), AfterValidator(_complete)]
Version = Annotated[str, AfterValidator(_version)]


class Manifest(Document):
    """A release's images, as its maker signs them."""

    format: Literal["keyturn-release"]
    version: Literal[1]
    release: Version
    images: list[Image] = Field(min_length=1)


class Identity(Document):
    """A keyless Sigstore signer. `{version}` in `name` stands for the manifest's release."""

    name: str = Field(min_length=1)
    issuer: str = Field(min_length=1)
    # Any repository can call a reusable workflow, and sign under that workflow's name.
    repository: str | None = Field(default=None, min_length=1)

    @property
    def ran_at_home(self) -> bool:
        return self.repository is None or self.name.startswith(f"{self.repository}/")

    def admits(self, found: Identity) -> bool:
        """Without a repository, the signing must have run in the one that the name lies in."""
        if (self.name, self.issuer) != (found.name, found.issuer):
            return False
        return self.repository == found.repository if self.repository else found.ran_at_home


def _public_key(pem: str) -> str:
    try:
        key = formats.load_pem_public_key(pem.encode())
    except ValueError, UnsupportedAlgorithm:
        raise ValueError("should be a PEM public key, from -----BEGIN PUBLIC KEY----- on") from None
    match key:
        case ec.EllipticCurvePublicKey(curve=ec.SECP256R1() | ec.SECP384R1() | ec.SECP521R1()):
            pass
        case rsa.RSAPublicKey(key_size=2048 | 3072 | 4096):
            pass
        case _:  # cosign signs with Ed25519ph, which cryptography lacks
            raise ValueError("should be ECDSA P-256, P-384 or P-521, or RSA-2048, 3072 or 4096")
    layout = formats.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(formats.Encoding.PEM, layout).decode()


class Signers(Document):
    """Whose release manifests count."""

    identities: list[Identity] = []
    keys: list[Annotated[str, AfterValidator(_public_key)]] = []


class Claims(Document):
    simulated: bool
    statement: Statement
    cpu: CpuClaims
    gpus: list[GpuClaims]
    release: Manifest | None = None


@dataclass(frozen=True)
class Check:
    """One fact, and whether it held. `passed` is None where it was not checked."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class Roots:
    """SHA-256 fingerprints of the certificates that chains must end in."""

    amd: frozenset[str]
    intel: frozenset[str]
    nvidia: frozenset[str]
    nvidia_rim: frozenset[str]
    simulated: bool
