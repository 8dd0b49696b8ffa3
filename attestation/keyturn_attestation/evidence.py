"""The evidence document, and how its parts are bound to one another.

GPU nonce       = SHA-256(challenges' Merkle root, statement)
CPU report data = SHA-512(GPU nonce, GPU report, GPU chain)
"""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, Protocol

from pydantic import Field, ValidationError

from keyturn_attestation import merkle, nvidia, snp
from keyturn_attestation.claims import Check, Claims, Document, Roots, Statement
from keyturn_attestation.errors import InvalidEvidence

CHALLENGE_SIZE = 32
Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]


class Challenge(Document):
    challenge: Bytes32


class SignedReport(Document):
    report: bytes
    chain: list[bytes]  # DER, leaf first


class Evidence(Document):
    version: Literal[1] = 1
    challenge: Bytes32
    path: Annotated[list[Bytes32], Field(max_length=32)]
    statement: str  # JSON, as text, since these very bytes are bound
    nvidia: SignedReport
    snp: SignedReport


class Hardware(Protocol):
    def gpu_report(self, nonce: bytes) -> SignedReport: ...

    def cpu_report(self, report_data: bytes) -> SignedReport: ...


def collect(hardware: Hardware, statement: str, challenges: Sequence[bytes]) -> list[Evidence]:
    """Answer all the challenges with one pair of reports."""
    root, paths = merkle.build(challenges)
    nonce = gpu_nonce(root, statement)
    gpu = hardware.gpu_report(nonce)
    cpu = hardware.cpu_report(cpu_report_data(nonce, gpu))
    return [
        Evidence(challenge=challenge, path=path, statement=statement, nvidia=gpu, snp=cpu)
        for challenge, path in zip(challenges, paths, strict=True)
    ]


def verify(evidence: Evidence, roots: Roots, at: datetime) -> tuple[list[Check], Claims | None]:
    """Check that the hardware vouches for the statement and for `evidence.challenge`.

    There are claims only if it does. Whether that challenge is fresh, only its author can tell.
    """
    nonce = gpu_nonce(merkle.root(evidence.challenge, evidence.path), evidence.statement)
    report_data = cpu_report_data(nonce, evidence.nvidia)
    checks, cpu, gpu = [], None, None
    try:
        cpu = snp.verify(evidence.snp.report, evidence.snp.chain, report_data, roots.amd, at)
        checks.append(Check("cpu report", True, "SEV-SNP: chain, signature and binding hold"))
    except InvalidEvidence as error:
        checks.append(Check("cpu report", False, str(error)))
    try:
        gpu = nvidia.verify(evidence.nvidia.report, evidence.nvidia.chain, nonce, roots.nvidia, at)
        checks.append(Check("gpu report", True, "NVIDIA: chain, signature and nonce hold"))
    except InvalidEvidence as error:
        checks.append(Check("gpu report", False, str(error)))
    if cpu is None or gpu is None:
        return checks, None

    try:
        statement = Statement.model_validate_json(evidence.statement)
    except ValidationError:
        return [*checks, Check("statement", False, "in a format that this release lacks")], None
    # A signature alone says nothing of stolen keys or old firmware, so real hardware fails closed.
    checks.append(
        Check("firmware", None, "the hardware is simulated, and protects nothing")
        if roots.simulated
        else Check("firmware", False, "this release cannot check revocation or firmware versions")
    )
    return checks, Claims(simulated=roots.simulated, statement=statement, cpu=cpu, gpu=gpu)


def gpu_nonce(root: bytes, statement: str) -> bytes:
    return hashlib.sha256(_join(b"keyturn gpu nonce v1", root, statement.encode())).digest()


def cpu_report_data(nonce: bytes, gpu: SignedReport) -> bytes:
    return hashlib.sha512(_join(b"keyturn report data v1", nonce, gpu.report, *gpu.chain)).digest()


def _join(*parts: bytes) -> bytes:
    return b"".join(len(part).to_bytes(8, "little") + part for part in parts)
