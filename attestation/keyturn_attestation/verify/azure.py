"""Azure's confidential VMs: a chip vouches for the paravisor's vTPM key, and that key for a quote.

The HCL report is OpenHCL's IgvmAttestRequest: a header, the SNP report, a second header, and JSON
claims whose hash is the report data. Neither header is signed.
"""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from cryptography.hazmat.primitives.asymmetric import rsa
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from keyturn_attestation.claims import AzureClaims, Check, Document, Roots
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import AzureEvidence, SnpEvidence
from keyturn_attestation.roots import amd_authorities
from keyturn_attestation.verify import snp, tpm
from keyturn_attestation.verify.certificates import parsing, read_certificates
from keyturn_attestation.verify.checklist import Checklist, verify_binding
from keyturn_attestation.verify.reader import Reader

MAGIC = b"HCLA"
MAX_SIZE = 0xFFFF  # of an NV index
DATA_START = 32 + snp.SIZE
AK_CERTIFICATE_REQUEST = 2
SNP_REPORT = 2
OTHER_REPORTS = {1: "VBS", 3: "Trusted Launch", 4: "Intel TDX", 5: "Arm CCA"}
HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
KEY_NAME = "HCLAkPub"

_BASE64 = TypeAdapter(bytes, config={"val_json_bytes": "base64"})


@dataclass(frozen=True)
class HclReport:
    report: bytes
    claims: bytes
    report_data: bytes  # what the report must hold to vouch for the claims

    @property
    def is_consistent(self) -> bool:
        return self.report[snp.REPORT_DATA] == self.report_data


class _Key(Document, extra="ignore"):
    kid: str
    n: bytes = b""
    e: bytes = b""


class _RuntimeClaims(Document, extra="ignore"):
    keys: list[_Key]


def verify(
    evidence: AzureEvidence, nonce: bytes | None, roots: Roots, at: datetime
) -> tuple[Checklist, AzureClaims | None]:
    """Any SNP guest can pass this with a key of its own. A policy must ask for the paravisor."""
    checks = Checklist()
    hcl = checks.attempt("cpu report", parse_unverified, evidence.hcl_report)
    if hcl is None:
        return checks, None
    inner = SnpEvidence(report=hcl.report, chain=evidence.chain, crl=evidence.crl)
    chip_checks, chip = snp.verify(inner, None, roots, at)
    checks += [check for check in chip_checks if check.name != "cpu binding"]
    key = checks.attempt("vtpm key", _attestation_key, hcl)
    if key is None:
        return checks, None
    if chip:
        checks.append(Check("vtpm key", True, "the report vouches for the vTPM's key"))
    quote = checks.attempt(
        "vtpm quote", tpm.verify, evidence.quote, evidence.signature, evidence.pcrs, key
    )
    if quote is None or chip is None:
        return checks, None
    checks.append(Check("vtpm quote", True, f"{len(quote.selection)} PCRs, signed by that key"))
    checks.check("cpu binding", verify_binding, quote.nonce, nonce)
    registers = {
        f"pcr{n}": pcr.hex() for n, pcr in zip(quote.selection, evidence.pcrs, strict=True)
    }
    return checks, AzureClaims(snp=chip, registers=registers, nonce=quote.nonce.hex())


def parse_unverified(hcl_report: bytes) -> HclReport:
    def expect(field: str, found: int, *accepted: int) -> int:
        if found not in accepted:
            expected = " or ".join(map(str, accepted))
            raise InvalidEvidence(f"the HCL report's {field}: expected {expected}, found {found}")
        return found

    reader = Reader(hcl_report, "the HCL report")
    if len(hcl_report) > MAX_SIZE:
        raise InvalidEvidence("the HCL report is larger than a TPM can hold")
    if (magic := reader.take(4)) != MAGIC:
        raise InvalidEvidence(f"expected an HCL report ({MAGIC.hex()}), found {magic.hex()}")
    expect("version", reader.number(4), 1, 2)
    size = reader.number(4)
    expect("request type", reader.number(4), AK_CERTIFICATE_REQUEST)
    expect("status", reader.number(16), 0)  # with the reserved words
    report = reader.take(snp.SIZE)
    data_size, data_version = reader.number(4), expect("data version", reader.number(4), 1, 2)
    if (kind := reader.number(4)) != SNP_REPORT:
        found = OTHER_REPORTS.get(kind, f"type {kind}")
        raise InvalidEvidence(f"expected an HCL report from SEV-SNP, found one from {found}")
    algorithm = HASHES[expect("hash type", reader.number(4), *HASHES)]
    claims_size = reader.number(4)
    if data_version == 2:
        reader.take(4)  # what the paravisor asks of the host
    claims = reader.take(claims_size)
    expect("data size", data_size, reader.position - DATA_START)
    expect("size", size, reader.position, snp.SIZE)  # as OpenHCL writes it, and as documented
    if reader.remaining:
        raise InvalidEvidence("the HCL report has unsigned data after its claims")
    report_data = hashlib.new(algorithm, claims).digest().ljust(64, b"\0")
    return HclReport(report, claims, report_data)


def without_padding(stored: bytes) -> bytes:
    return stored[: DATA_START + int.from_bytes(stored[DATA_START:][:4], "little")]


def snp_report(hcl_report: bytes) -> bytes:
    """Not verified."""
    return parse_unverified(hcl_report).report


def from_trustee(file: bytes) -> AzureEvidence:
    """Evidence as Confidential Containers' attester writes it, versions 0 to 2. It has no CRL."""
    with parsing("the file of Azure evidence"):
        fields = from_json(file)
        if "td_quote" in fields:
            raise InvalidEvidence("expected Azure evidence from SEV-SNP, found it from Intel TDX")
        if "tpm_quote" in fields:
            quote, decode = fields["tpm_quote"], bytes.fromhex
            report, vcek = map(_BASE64.validate_strings, (fields["hcl_report"], fields["vcek"]))
        else:
            quote, decode = fields["quote"], _from_numbers
            report, vcek = _from_numbers(fields["report"]), str.encode(fields["vcek"])
        return AzureEvidence(
            hcl_report=report.rstrip(b"\0"),  # the file holds the whole of the TPM's index
            chain=snp.complete_chain(read_certificates(vcek), amd_authorities()),
            quote=decode(quote["message"]),
            signature=decode(quote["signature"]),
            pcrs=[decode(pcr) for pcr in quote["pcrs"]],
        )


def _from_numbers(numbers: Any, /) -> bytes:
    return bytes(iter(numbers))  # bytes(n) would allocate n of them


def _attestation_key(hcl: HclReport) -> rsa.RSAPublicKey:
    if not hcl.is_consistent:
        raise InvalidEvidence(
            "the report vouches for other claims: "
            f"expected {hcl.report_data.hex()}, found {hcl.report[snp.REPORT_DATA].hex()}"
        )
    try:
        keys = _RuntimeClaims.model_validate_json(hcl.claims).keys
    except ValidationError:
        raise InvalidEvidence("the HCL report's claims are malformed") from None
    if len(named := [key for key in keys if key.kid == KEY_NAME]) != 1:
        raise InvalidEvidence(f"expected one key named {KEY_NAME}, found {len(named)}")
    e, n = int.from_bytes(named[0].e, "big"), int.from_bytes(named[0].n, "big")
    if not 2048 <= n.bit_length() <= 4096:
        raise InvalidEvidence(f"expected an RSA key of 2048 to 4096 bits, found {n.bit_length()}")
    with parsing("the vTPM's key"):
        return rsa.RSAPublicNumbers(e, n).public_key()
