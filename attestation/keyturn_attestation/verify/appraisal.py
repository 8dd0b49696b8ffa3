"""A whole evidence document: each part, and that they belong together."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from pydantic import ValidationError

from keyturn_attestation import merkle
from keyturn_attestation.claims import (
    Check,
    Claims,
    CpuClaims,
    GpuClaims,
    GpuMode,
    Roots,
    Statement,
)
from keyturn_attestation.errors import InvalidEvidence, NotGiven
from keyturn_attestation.evidence import (
    AzureEvidence,
    CpuEvidence,
    Evidence,
    SnpEvidence,
    TdxEvidence,
    cpu_report_data,
    gpu_nonce,
    quote_nonce,
)
from keyturn_attestation.verify import azure, nvidia, snp, tdx
from keyturn_attestation.verify.certificates import load, name_of
from keyturn_attestation.verify.checklist import Checklist

BINDINGS = {"cpu binding", "gpu binding", "vtpm key"}
# A version 1 simulator kept no keys that could sign what other checks need.
VERSION_1_ROOT = "Simulated ARK"
VERSION_1_CHECKS = {"cpu report", "gpu report", *BINDINGS}


def verify(evidence: Evidence, roots: Roots, at: datetime) -> tuple[list[Check], Claims | None]:
    """Check that the hardware vouches for the statement and for `evidence.challenge`.

    There are claims only if it does, though other checks may have failed. Whether that challenge
    is fresh, only its author can tell.
    """
    nonce = gpu_nonce(merkle.root(evidence.challenge, evidence.path), evidence.statement)
    report_data = cpu_report_data(nonce, evidence.gpus, evidence.release)
    checks, cpu = verify_cpu(evidence.cpu, report_data, roots, at)
    gpus = []
    for number, part in enumerate(evidence.gpus):
        found, gpu = nvidia.verify(part, nonce, roots, at)
        checks += of_gpu(found, number, len(evidence.gpus))
        gpus += [gpu] if gpu else []

    claims = None
    bound = all(check.passed for check in checks if check.name in BINDINGS)
    authentic = bound and len(gpus) == len(evidence.gpus)
    if cpu and authentic and (statement := checks.attempt("statement", _parse, evidence.statement)):
        checks.check("gpu mode", verify_gpu_mode, statement.gpu_mode, gpus)
        claims = Claims(simulated=roots.simulated, statement=statement, cpu=cpu, gpus=gpus)
    if claims and roots.simulated and _from_version_1_simulator(evidence.cpu):
        return [_excused(check) for check in checks], claims
    return required(checks), claims


def verify_cpu(
    evidence: CpuEvidence, report_data: bytes, roots: Roots, at: datetime
) -> tuple[Checklist, CpuClaims | None]:
    match evidence:
        case SnpEvidence():
            return snp.verify(evidence, report_data, roots, at)
        case TdxEvidence():
            return tdx.verify(evidence, report_data, roots, at)
        case AzureEvidence():
            return azure.verify(evidence, quote_nonce(report_data), roots, at)


def verify_gpu_mode(mode: GpuMode | None, gpus: Sequence[GpuClaims] = ()) -> str:
    if mode is None:
        raise NotGiven("the statement does not give the GPU's mode")
    plain_links = mode.plain_links or any(gpu.plain_links for gpu in gpus)
    faults = {
        "expected confidential mode on, found it off": not mode.confidential,
        "expected developer tools off, found them on": mode.developer_tools,
        "expected the production environment, found another": not mode.production,
        "expected encrypted links between GPUs, found protected PCIe mode": plain_links,
    }
    if any(faults.values()):
        raise InvalidEvidence("; ".join(fault for fault in faults if faults[fault]))
    return "confidential, with developer tools off"


def of_gpu(checks: Sequence[Check], number: int, count: int) -> list[Check]:
    label = f"GPU {number}: " if count > 1 else ""
    return [replace(check, detail=label + check.detail) for check in checks]


def required(checks: Sequence[Check]) -> list[Check]:
    """What could not be checked has failed."""
    return [replace(check, passed=bool(check.passed)) for check in checks]


def _parse(statement: str) -> Statement:
    try:
        return Statement.model_validate_json(statement)
    except ValidationError:
        raise InvalidEvidence("in a format that this release lacks") from None


def _from_version_1_simulator(cpu: CpuEvidence) -> bool:
    return isinstance(cpu, SnpEvidence) and name_of(load(cpu.chain[-1])) == VERSION_1_ROOT


def _excused(check: Check) -> Check:
    if check.passed or check.name in VERSION_1_CHECKS:
        return check
    return Check(check.name, None, "a version 1 simulator cannot show this")
