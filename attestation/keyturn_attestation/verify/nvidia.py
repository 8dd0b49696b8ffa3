"""An NVIDIA GPU: its report, against its certificates, reference manifests and OCSP answers."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal

from cryptography import x509

from keyturn_attestation.claims import GpuClaims, Roots, version_order
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import GpuEvidence
from keyturn_attestation.verify import ocsp, rim
from keyturn_attestation.verify.certificates import (
    load,
    name_of,
    parsing,
    verify_chain,
    verify_report_signature,
)
from keyturn_attestation.verify.checklist import Checklist, verify_binding
from keyturn_attestation.verify.spdm import DISABLED, Field, Report, parse_unverified

Architecture = Literal["hopper", "blackwell"]

CHAIN_LENGTH = 5
ARCHITECTURES: dict[str, Architecture] = {"GH": "hopper", "GB": "blackwell"}  # by chip name
FIRST_DRIVER_WITH_FIRMWARE_ID = "550"
NVDEC0_INDEX = 35
ENCRYPTED_MODES = (0, 1)  # as feature flags: one GPU, or several with encrypted links

# TCG DICE: Hopper's composite identity and Blackwell's TcbInfo. In both, the firmware id is the
# first SHA-384 FWID, whose DER is the algorithm's OID and then a 48-byte OCTET STRING.
DICE_IDENTITY = x509.ObjectIdentifier("2.23.133.5.4.1")
DICE_TCB_INFO = x509.ObjectIdentifier("2.23.133.5.4.1.1")
FWID_HEADER = bytes.fromhex("06096086480165030402020430")


def verify(
    evidence: GpuEvidence, nonce: bytes | None, roots: Roots, at: datetime
) -> tuple[Checklist, GpuClaims | None]:
    checks = Checklist()
    signed = checks.attempt("gpu report", _verify_report, evidence, roots, at)
    if signed is None:
        return checks, None
    report, claims, certified_id = signed
    checks.check("gpu report", lambda: f"signed by a {claims.architecture.title()} GPU")
    if _has_firmware_id(report, certified_id):
        checks.check("gpu firmware id", _verify_firmware_id, report, certified_id)
    checks.check("gpu binding", verify_binding, report.nonce, nonce)

    rims: dict[str, rim.Rim] = {}
    for kind, xml, version in (
        ("driver", evidence.driver_rim, claims.driver),
        ("vbios", evidence.vbios_rim, claims.vbios),
    ):
        if found := checks.attempt(f"{kind} rim", _verify_rim, xml, version, roots, at):
            checks.check(f"{kind} rim", _verify_subject, found, version, claims.architecture)
            rims[kind] = found
    if rims:
        checks.check("gpu measurements", _verify_measurements, report, rims)

    chains = {"gpu": evidence.chain} | {kind: found.chain for kind, found in rims.items()}
    for kind, chain in chains.items():
        needed = ocsp.pairs(chain, device=kind == "gpu")
        checks.check(f"{kind} revocation", ocsp.verify, needed, evidence.ocsp, at)
    return checks, claims


def rim_ids(report: Report, chain: Sequence[bytes]) -> tuple[str, str]:
    """The driver's RIM and the VBIOS's, as NVIDIA's service names them."""
    if _architecture(chain) == "hopper":
        family = "NV_GPU_DRIVER_GH100"
    else:
        chip = report.text(Field.CHIP_NAME) if Field.CHIP_NAME in report.fields else "GB100"
        family = f"NV_GPU_CC_DRIVER_{chip}"
    board = "_".join(map(report.text, (Field.PROJECT, Field.PROJECT_SKU, Field.CHIP_SKU)))
    vbios = f"NV_GPU_VBIOS_{board}_{report.vbios.replace('.', '')}"
    return f"{family}_{report.driver}".upper(), vbios.upper()


def firmware_id(leaf: x509.Certificate) -> bytes | None:
    with parsing("a certificate"):
        for extension in leaf.extensions:
            if extension.oid in (DICE_IDENTITY, DICE_TCB_INFO):
                return bytes(extension.value.public_bytes().partition(FWID_HEADER)[2][:48])
    return None


def _verify_report(
    evidence: GpuEvidence, roots: Roots, at: datetime
) -> tuple[Report, GpuClaims, bytes | None]:
    report = parse_unverified(evidence.report)
    leaf = verify_chain(evidence.chain, roots.nvidia, at)[0]
    architecture = _architecture(evidence.chain)
    verify_report_signature(leaf, report.r, report.s, report.signed)
    claims = GpuClaims(
        architecture=architecture,
        driver=report.driver,
        vbios=report.vbios,
        plain_links=_has_plain_links(report),
    )
    return report, claims, firmware_id(leaf)


def _architecture(chain: Sequence[bytes]) -> Architecture:
    """By the authority below the root, such as "NVIDIA GH100 Identity", which no GPU can choose."""
    # With fewer, an OCSP responder could sign reports; with more, NVIDIA's answers would not do.
    if len(chain) != CHAIN_LENGTH:
        raise InvalidEvidence(
            f"expected a chain of {CHAIN_LENGTH} certificates, found {len(chain)}"
        )
    name = name_of(load(chain[-2]))
    chip = re.search(r"\b([A-Z]{2})[0-9]", name)
    family = chip[1] if chip else "GH" * (name == "Simulated GPU identity")  # version 1 names none
    if family not in ARCHITECTURES:
        raise InvalidEvidence(f"expected a Hopper or Blackwell GPU, found one under {name!r}")
    return ARCHITECTURES[family]


def _has_firmware_id(report: Report, certified: bytes | None) -> bool:
    recent = version_order(report.driver) >= version_order(FIRST_DRIVER_WITH_FIRMWARE_ID)
    return Field.FIRMWARE_ID in report.fields or (recent and certified is not None)


def _verify_firmware_id(report: Report, certified: bytes | None) -> str:
    found = report.fields.get(Field.FIRMWARE_ID)
    if not certified or found != certified:
        raise InvalidEvidence(
            f"expected {_shown(certified)} as in the certificate, found {_shown(found)}"
        )
    return "the signing key belongs to the firmware that is running"


def _has_plain_links(report: Report) -> bool:
    status = report.fields.get(Field.PROTECTED_PCIE_STATUS, DISABLED)
    mode = int.from_bytes(report.fields.get(Field.FEATURE_FLAG, b"")[:8], "little")
    return status != DISABLED or mode not in ENCRYPTED_MODES


def _verify_rim(xml: bytes | None, version: str, roots: Roots, at: datetime) -> rim.Rim:
    if xml is None:  # not merely unchecked: without it, the report could be of any firmware
        raise InvalidEvidence(f"the RIM is missing: expected the one for {version}, found none")
    return rim.verify(xml, roots.nvidia_rim, at)


def _verify_subject(found: rim.Rim, version: str, architecture: Architecture) -> str:
    """No driver's version has the five parts of a VBIOS's, so neither RIM passes as the other."""
    if found.version.upper() != version:
        raise InvalidEvidence(
            f"the RIM is for another version: expected {version}, found {found.version}"
        )
    if found.edition.upper() != "GPU" or ARCHITECTURES.get(found.product[:2]) != architecture:
        raise InvalidEvidence(
            f"the RIM is for another device: expected a {architecture.title()} GPU, "
            f"found {found.product} {found.edition}"
        )
    return f"signed for {version}"


def _verify_measurements(report: Report, rims: Mapping[str, rim.Rim]) -> str:
    expected: dict[int, list[bytes]] = {}
    for found in rims.values():
        if both := sorted(expected.keys() & found.measurements.keys()):
            raise InvalidEvidence(f"both RIMs claim measurements {', '.join(map(str, both))}")
        expected |= found.measurements
    if report.fields.get(Field.NVDEC0_STATUS) == DISABLED:  # its firmware was never loaded
        expected.pop(NVDEC0_INDEX, None)
    if differences := {
        index: f"{index}: expected {' or '.join(map(_shown, allowed))}, found {_shown(value)}"
        for index, allowed in sorted(expected.items())
        if (value := report.measurements.get(index)) not in allowed
    }:
        indexes = ", ".join(map(str, differences))
        raise InvalidEvidence("; ".join([f"measurements {indexes} differ", *differences.values()]))
    return f"{len(expected)} match the {' and the '.join(f'{kind} RIM' for kind in rims)}"


def _shown(digest: bytes | None) -> str:
    return digest[:64].hex() if digest else "none"
