"""AMD SEV-SNP attestation reports, versions 2 to 5 (AMD publication 56860)."""

from collections.abc import Collection, Sequence
from datetime import datetime

from keyturn_attestation.certificates import verify_chain, verify_signature
from keyturn_attestation.claims import CpuClaims
from keyturn_attestation.errors import InvalidEvidence

SIZE = 0x4A0
VERSION = slice(0x00, 0x04)
POLICY = slice(0x08, 0x10)
VMPL = slice(0x30, 0x34)
ALGORITHM = slice(0x34, 0x38)
REPORT_DATA = slice(0x50, 0x90)
MEASUREMENT = slice(0x90, 0xC0)
CPUID = slice(0x188, 0x18B)
CHIP_ID = slice(0x1A0, 0x1E0)
SIGNED = slice(0, 0x2A0)
SIGNATURE_R = slice(0x2A0, 0x2E8)
SIGNATURE_S = slice(0x2E8, 0x330)

ECDSA_P384_SHA384 = 1
POLICY_SMT = 1 << 16
POLICY_RESERVED = 1 << 17
POLICY_MIGRATION_AGENT = 1 << 18
POLICY_DEBUG = 1 << 19


def verify(
    report: bytes, chain: Sequence[bytes], report_data: bytes, roots: Collection[str], at: datetime
) -> CpuClaims:
    """Check the report's form, chain and signature, and that it carries `report_data`."""

    def number(field: slice) -> int:
        return int.from_bytes(report[field], "little")

    if len(report) != SIZE:
        raise InvalidEvidence(f"an SEV-SNP report has {SIZE} bytes, not {len(report)}")
    if not 2 <= number(VERSION) <= 5:
        raise InvalidEvidence(f"report version {number(VERSION)} is not among 2 to 5")
    if number(ALGORITHM) != ECDSA_P384_SHA384:
        raise InvalidEvidence("the report is not signed with ECDSA P-384")
    if any(report[SIGNATURE_S.stop :]):
        raise InvalidEvidence("the report has unsigned data after its signature")

    key = verify_chain(chain, roots, at)
    verify_signature(key, number(SIGNATURE_R), number(SIGNATURE_S), report[SIGNED])
    if report[REPORT_DATA] != report_data:
        raise InvalidEvidence("the report was made for another challenge, statement or GPU report")

    return CpuClaims(
        measurement=report[MEASUREMENT].hex(),
        chip_id=report[CHIP_ID].hex(),
        debug=bool(number(POLICY) & POLICY_DEBUG),
        migration_agent=bool(number(POLICY) & POLICY_MIGRATION_AGENT),
        vmpl=number(VMPL),
    )
