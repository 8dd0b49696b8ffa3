"""The evidence document, and how its parts are bound to one another.

GPU nonce       = SHA-256(challenges' Merkle root, statement)
CPU report data = SHA-512(GPU nonce, each GPU's report and chain, the release manifest and bundle)

Collateral is not bound, since its vendor signs it. Chains are DER, leaf first.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Protocol

from pydantic import Field, RootModel

from keyturn_attestation import merkle
from keyturn_attestation.claims import Document, GpuMode

CHALLENGE_SIZE = 32
MAX_EVIDENCE_BYTES = 2 << 20
MAX_GPUS = 8
MAX_CHAIN_LENGTH = 8
MAX_OCSP_ANSWERS = 24

Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]
Chain = Annotated[list[bytes], Field(max_length=MAX_CHAIN_LENGTH)]


class Challenge(Document):
    challenge: Bytes32


class SnpEvidence(Document):
    platform: Literal["snp"] = "snp"
    report: bytes
    chain: Chain
    crl: bytes | None = None


class TdxEvidence(Document):
    platform: Literal["tdx"] = "tdx"
    quote: bytes
    collateral: str  # dcap-qvl's JSON
    event_log: bytes | None = None


class AzureEvidence(Document):
    """The quote's nonce is the SHA-256 of the CPU report data, which would not fit."""

    platform: Literal["azure"] = "azure"
    hcl_report: bytes
    chain: Chain
    crl: bytes | None = None
    quote: bytes  # TPMS_ATTEST
    signature: bytes  # the bare RSA signature
    pcrs: Annotated[list[Bytes32], Field(max_length=24)]


CpuEvidence = Annotated[SnpEvidence | TdxEvidence | AzureEvidence, Field(discriminator="platform")]


class GpuEvidence(Document):
    report: bytes
    chain: Chain
    driver_rim: bytes | None = None
    vbios_rim: bytes | None = None
    ocsp: Annotated[list[bytes], Field(max_length=MAX_OCSP_ANSWERS)] = []  # for all three chains


class SignedManifest(Document):
    manifest: bytes
    bundle: bytes  # Sigstore's JSON


class Evidence(Document):
    version: Literal[2] = 2
    challenge: Bytes32
    path: Annotated[list[Bytes32], Field(max_length=32)]
    statement: str  # JSON, as text, since these very bytes are bound
    cpu: CpuEvidence
    gpus: Annotated[list[GpuEvidence], Field(min_length=1, max_length=MAX_GPUS)]
    release: SignedManifest | None = None


class _Version1(Document):
    version: Literal[1]
    challenge: Bytes32
    path: Annotated[list[Bytes32], Field(max_length=32)]
    statement: str
    snp: SnpEvidence
    nvidia: GpuEvidence


class AnyEvidence(RootModel[Annotated[Evidence | _Version1, Field(discriminator="version")]]):
    """Evidence as any release has written it."""

    @property
    def current(self) -> Evidence:
        if isinstance(old := self.root, Evidence):
            return old
        parts = old.model_dump(include={"challenge", "path", "statement"})
        return Evidence(**parts, cpu=old.snp, gpus=[old.nvidia])


class Hardware(Protocol):
    """Each of these may raise CollectionFailed."""

    def gpu_mode(self) -> GpuMode: ...

    def gpu_evidence(self, nonce: bytes) -> list[GpuEvidence]: ...

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence: ...


def collect(
    hardware: Hardware, statement: str, root: bytes, release: SignedManifest | None = None
) -> Evidence:
    """One round of reports for all the challenges under `root`. `answer` gives each its own."""
    nonce = gpu_nonce(root, statement)
    gpus = hardware.gpu_evidence(nonce)
    cpu = hardware.cpu_evidence(cpu_report_data(nonce, gpus, release))
    return Evidence(
        challenge=root, path=[], statement=statement, cpu=cpu, gpus=gpus, release=release
    )


def answer(challenges: Sequence[bytes], collect: Callable[[bytes], Evidence]) -> list[Evidence]:
    root, paths = merkle.build(challenges)
    shared = collect(root)
    return [
        shared.model_copy(update={"challenge": challenge, "path": path})
        for challenge, path in zip(challenges, paths, strict=True)
    ]


def gpu_nonce(root: bytes, statement: str) -> bytes:
    return hashlib.sha256(_join(b"keyturn gpu nonce v1", root, statement.encode())).digest()


def cpu_report_data(
    nonce: bytes, gpus: Sequence[GpuEvidence], release: SignedManifest | None
) -> bytes:
    parts = [part for gpu in gpus for part in (gpu.report, *gpu.chain)]
    parts += [release.manifest, release.bundle] if release else []
    return hashlib.sha512(_join(b"keyturn report data v1", nonce, *parts)).digest()


def quote_nonce(report_data: bytes) -> bytes:
    return hashlib.sha256(report_data).digest()


def _join(*parts: bytes) -> bytes:
    return b"".join(len(part).to_bytes(8, "little") + part for part in parts)
