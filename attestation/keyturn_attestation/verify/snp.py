"""AMD SEV-SNP reports, versions 2 to 5 (AMD publication 56860), and their certificates (57230)."""

from collections.abc import Sequence
from datetime import datetime
from typing import get_args

from cryptography import x509

from keyturn_attestation.claims import Processor, Product, Roots, SnpClaims
from keyturn_attestation.errors import InvalidEvidence, NotGiven
from keyturn_attestation.evidence import SnpEvidence
from keyturn_attestation.verify import crl
from keyturn_attestation.verify.certificates import (
    load,
    name_of,
    parsing,
    verify_chain,
    verify_report_signature,
)
from keyturn_attestation.verify.checklist import Checklist, verify_binding

SIZE = 0x4A0
VERSION = slice(0x00, 0x04)
GUEST_SVN = slice(0x04, 0x08)
POLICY = slice(0x08, 0x10)
FAMILY_ID = slice(0x10, 0x20)
IMAGE_ID = slice(0x20, 0x30)
VMPL = slice(0x30, 0x34)
ALGORITHM = slice(0x34, 0x38)
PLATFORM_INFO = slice(0x40, 0x48)
SIGNER_INFO = slice(0x48, 0x4C)
REPORT_DATA = slice(0x50, 0x90)
MEASUREMENT = slice(0x90, 0xC0)
ID_KEY = slice(0xE0, 0x110)
CPUID = slice(0x188, 0x18B)
CHIP_ID = slice(0x1A0, 0x1E0)
SIGNED = slice(0, 0x2A0)
SIGNATURE_R = slice(0x2A0, 0x2E8)
SIGNATURE_S = slice(0x2E8, 0x330)
TCBS = {"reported": 0x180, "committed": 0x1E0, "launch": 0x1F0, "current": 0x38}
MITIGATIONS = {"launch": slice(0x1F8, 0x200), "current": slice(0x200, 0x208)}

ECDSA_P384_SHA384 = 1
POLICY_SMT = 1 << 16
POLICY_RESERVED = 1 << 17
POLICY_MIGRATION_AGENT = 1 << 18
POLICY_DEBUG = 1 << 19
ALIAS_CHECK_COMPLETE = 1 << 5

# Each component's byte in a TCB version.
TCB_LAYOUTS: dict[Product, dict[str, int]] = {
    "milan": {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7},
    "genoa": {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7},
    "turin": {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7},
}
CPUID_MODELS: dict[Product, tuple[int, list[int]]] = {
    "milan": (0x19, [*range(0x10)]),
    "genoa": (0x19, [*range(0x10, 0x20), *range(0xA0, 0xB0)]),
    "turin": (0x1A, [*range(0x20)]),
}
EXTENSIONS = {
    name: x509.ObjectIdentifier(f"1.3.6.1.4.1.3704.1.{arc}")
    for name, arc in {
        "bootloader": "3.1",
        "tee": "3.2",
        "snp": "3.3",
        "microcode": "3.8",
        "fmc": "3.9",
        "chip id": "4",
        "cloud provider": "5",
    }.items()
}


def verify(
    evidence: SnpEvidence, report_data: bytes | None, roots: Roots, at: datetime
) -> tuple[Checklist, SnpClaims | None]:
    checks = Checklist()
    signed = checks.attempt("cpu report", _verify_report, evidence, roots, at)
    if signed is None:
        return checks, None
    claims, chain = signed
    checks.check("cpu report", lambda: f"SEV-SNP, signed by a {claims.product.title()} chip")
    checks.check("cpu certificate", _verify_extensions, chain, claims)
    checks.check("cpu revocation", _verify_revocation, evidence.crl, chain, at)
    checks.check("cpu binding", verify_binding, evidence.report[REPORT_DATA], report_data)
    return checks, claims


def parse_unverified(report: bytes, product: Product | None = None) -> SnpClaims:
    """`product` is for version 2, which does not name its own."""

    def number(field: slice) -> int:
        return int.from_bytes(report[field], "little")

    if len(report) != SIZE:
        raise InvalidEvidence(f"expected a report of {SIZE} bytes, found {len(report)}")
    if not 2 <= (version := number(VERSION)) <= 5:
        raise InvalidEvidence(f"expected report version 2 to 5, found {version}")
    if (signer := number(SIGNER_INFO) >> 2 & 7) > 1 or number(ALGORITHM) != ECDSA_P384_SHA384:
        raise InvalidEvidence("the report is not signed by a VCEK or VLEK, with ECDSA P-384")
    if any(report[SIGNATURE_S.stop :]):
        raise InvalidEvidence("the report has unsigned data after its signature")
    if not (product := product_of(*report[CPUID][:2]) or product):
        raise InvalidEvidence("the report is from none of Milan, Genoa and Turin")
    return SnpClaims(
        version=version,
        product=product,
        processor=_processor(product, *report[CPUID][1:]),
        guest_svn=number(GUEST_SVN),
        signer="vlek" if signer else "vcek",
        measurement=report[MEASUREMENT].hex(),
        report_data=report[REPORT_DATA].hex(),
        chip_id=report[CHIP_ID].hex(),
        id_key=report[ID_KEY].hex(),
        family_id=report[FAMILY_ID].hex(),
        image_id=report[IMAGE_ID].hex(),
        debug=bool(number(POLICY) & POLICY_DEBUG),
        migration_agent=bool(number(POLICY) & POLICY_MIGRATION_AGENT),
        vmpl=number(VMPL),
        alias_check=bool(number(PLATFORM_INFO) & ALIAS_CHECK_COMPLETE),
        tcb={
            kind: {component: report[start + at] for component, at in TCB_LAYOUTS[product].items()}
            for kind, start in TCBS.items()
        },
        mitigations={kind: number(field) * (version >= 5) for kind, field in MITIGATIONS.items()},
    )


def product_of(family: int, model: int) -> Product | None:
    for product, (its_family, its_models) in CPUID_MODELS.items():
        if family == its_family and model in its_models:
            return product
    return None


def hardware_id(claims: SnpClaims) -> bytes:
    """The chip, as its VCEK and AMD's key service name it."""
    return bytes.fromhex(claims.chip_id)[: 8 if claims.product == "turin" else 64]


def complete_chain(chain: Sequence[bytes], authorities: Sequence[bytes]) -> list[bytes]:
    """Extend a chain by issuers' names. `verify` checks the links."""
    longer = list(chain)
    with parsing("a certificate"):
        by_name = {load(der).subject: der for der in authorities}
        while (issuer := by_name.get(load(longer[-1]).issuer)) and issuer not in longer:
            longer.append(issuer)
    return longer


def _verify_revocation(der: bytes | None, chain: Sequence[x509.Certificate], at: datetime) -> str:
    """The ARK's list names revoked ASKs and ASVKs. A floor on the TCB rules out old VCEKs."""
    if der is None:
        raise NotGiven("AMD's CRL was not given")
    *_, intermediate, root = chain
    crl.verify(der, root, [intermediate], at)
    return f"{name_of(intermediate)!r} is not revoked"


def _verify_report(
    evidence: SnpEvidence, roots: Roots, at: datetime
) -> tuple[SnpClaims, list[x509.Certificate]]:
    chain, report = verify_chain(evidence.chain, roots.amd, at), evidence.report
    if len(chain) != 3:
        raise InvalidEvidence(f"expected a chain of 3 certificates, found {len(chain)}")
    claims = parse_unverified(report, _product_under(chain[-1]))
    r, s = (int.from_bytes(report[field], "little") for field in (SIGNATURE_R, SIGNATURE_S))
    verify_report_signature(chain[0], r, s, report[SIGNED])
    return claims, chain


def _processor(product: Product, model: int, stepping: int) -> Processor:
    match product, model, stepping:
        case "milan", 0x01, 2:
            return "milan-x"
        case "genoa", 0x11, 2:
            return "genoa-x"
        case "genoa", _, _ if model >= 0xA0:
            return "siena"
        case "turin", _, _ if model >= 0x10:
            return "turin-dense"
    return product


def _product_under(root: x509.Certificate) -> Product | None:
    name = name_of(root).lower()
    return next((product for product in get_args(Product) if name.endswith(product)), None)


def _verify_extensions(chain: Sequence[x509.Certificate], claims: SnpClaims) -> str:
    """A key for old firmware, which may have leaked, must not vouch for a report of newer."""
    with parsing("a certificate"):
        values = {
            extension.oid: extension.value.public_bytes() for extension in chain[0].extensions
        }
    found = {name: values[oid] for name, oid in EXTENSIONS.items() if oid in values}
    comparisons: dict[str, tuple[object, object]] = {
        "product": (claims.product, _product_under(chain[-1])),
        "key": (claims.signer, "vlek" if "cloud provider" in found else "vcek"),
    }
    for component, level in claims.tcb["reported"].items():
        comparisons[component] = (level, _der_integer(found.get(component, b"")))
    # A host may mask the chip id, and the report then claims none.
    if claims.signer == "vcek" and any(expected := hardware_id(claims)):
        named = found.get("chip id", b"")
        if len(named) == len(expected) + 2:  # early VCEKs wrap it in an OCTET STRING
            named = named[2:]
        comparisons["chip id"] = (expected.hex(), named[: len(expected)].hex() or None)
    if differences := [
        f"{name}: expected {in_report} as in the report, found {in_certificate}"
        for name, (in_report, in_certificate) in comparisons.items()
        if in_report != in_certificate
    ]:
        raise InvalidEvidence("; ".join(differences))
    return f"the {claims.signer.upper()} is for this report's product and firmware"


def _der_integer(der: bytes) -> int | None:
    is_short_integer = len(der) > 2 and der[:2] == bytes([2, len(der) - 2])
    return int.from_bytes(der[2:], "big") if is_short_integer else None
