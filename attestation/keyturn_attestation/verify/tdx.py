"""Intel TDX quotes, versions 4 and 5.

dcap-qvl checks the quote's signatures, the quoting enclave, the TDX module, the TD's attributes
and the TCB level. A panic in it ends the process, so it gets only a quote whose framing is exact,
and certificates and collateral that are already known to be Intel's.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

import dcap_qvl  # type: ignore[import-untyped]
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from keyturn_attestation.claims import Roots, TdxClaims
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import TdxEvidence
from keyturn_attestation.verify import event_log, pcs
from keyturn_attestation.verify.certificates import (
    load,
    name_of,
    parsing,
    verify_chain,
)
from keyturn_attestation.verify.checklist import Checklist, expect, verify_binding
from keyturn_attestation.verify.reader import Reader

MAX_QUOTE_BYTES = 64 << 10  # with its padding

ECDSA_P256 = 2
TDX = 0x81
BODY_SIZES = {2: 584, 3: 648, 4: 885}  # TDX 1.0, 1.5 and 1.5 extended, by body type
PCK_CHAIN = 5
QE_REPORT = 6
QE_REPORT_SIZE = 384
P256_PAIR_SIZE = 64  # a signature or a public key

# In every type of body.
TEE_TCB_SVN = slice(0, 16)
ATTRIBUTES = slice(120, 128)
REGISTERS = {
    "mrtd": slice(136, 184),
    "rtmr0": slice(328, 376),
    "rtmr1": slice(376, 424),
    "rtmr2": slice(424, 472),
    "rtmr3": slice(472, 520),
}
REPORT_DATA = slice(520, 584)
SERVICE_TDS = slice(600, 648)  # from TDX 1.5 on

# dcap-qvl's refusals of a TD's attributes: what each means, and what was expected.
ATTRIBUTE_FAULTS = {
    "Debug mode is enabled": ("the host can debug this TD", "bit 0 clear"),
    "TD profiling is enabled": ("the host can profile this TD", "bits 4 to 6 clear"),
    "TD migration is enabled": ("the host can migrate this TD", "bit 29 clear"),
    "SERVTD_EXT is enabled": ("the host can change this TD's service TDs", "bit 17 clear"),
    "SEPT_VE_DISABLE is not enabled": ("the host can inject #VE into this TD", "bit 28 set"),
    "Reserved bits in TD attributes are set": ("the TD has unknown features", "no reserved bit"),
}

PckAuthority = Literal["platform", "processor"]


class _Quote(NamedTuple):
    data: bytes  # without padding
    version: int
    body: bytes
    chain: list[bytes]

    @property
    def attributes(self) -> int:
        return int.from_bytes(self.body[ATTRIBUTES], "little")


def verify(
    evidence: TdxEvidence, report_data: bytes | None, roots: Roots, at: datetime
) -> tuple[Checklist, TdxClaims | None]:
    checks = Checklist()
    claims = checks.attempt("cpu report", _verify_quote, evidence, roots, at)
    if claims is None:
        return checks, None
    checks.check("cpu report", lambda: "TDX, with debugging and migration off")
    checks.check("cpu binding", verify_binding, bytes.fromhex(claims.report_data), report_data)
    checks.check("event log", event_log.verify, evidence.event_log, claims.registers)
    return checks, claims


def trim(quote: bytes) -> bytes:
    """The quote without the zeros that may follow it."""
    return _parse(quote).data


def platform_unverified(quote: bytes) -> tuple[str, PckAuthority]:
    """The FMSPC, in hex, and the PCK CA: what Intel's PCS needs to find a quote's collateral."""
    chain = [load(der) for der in _parse(quote).chain]
    return _pck_extension(chain[0]).fmspc.hex(), _authority(chain)


def _parse(padded: bytes) -> _Quote:
    """The signature data's types and lengths are unsigned, and dcap-qvl lets them be loose."""
    if len(padded) > MAX_QUOTE_BYTES:
        raise InvalidEvidence(f"the quote is larger than {MAX_QUOTE_BYTES >> 10} KiB")
    reader = Reader(padded, "the quote")
    version, key_type, tee = reader.number(2), reader.number(2), reader.number(4)
    if version not in (4, 5) or tee != TDX:
        raise InvalidEvidence(
            f"expected a TDX quote (TEE type {TDX:#x}) of version 4 or 5, "
            f"found TEE type {tee:#x} and version {version}"
        )
    expect("attestation key type", ECDSA_P256, key_type)
    reader.take(40)
    if version == 4:
        body = reader.take(BODY_SIZES[2])
    else:
        if (body_type := reader.number(2)) not in BODY_SIZES:
            raise InvalidEvidence(f"expected a TD's body, of type 2 to 4, found type {body_type}")
        body = reader.sized(4)
        expect("body size", BODY_SIZES[body_type], len(body))
    signatures = reader.nested(4)
    if any(padded[reader.position :]):
        raise InvalidEvidence("the quote has unsigned data after its end")
    signatures.take(2 * P256_PAIR_SIZE)
    enclave = _certification(signatures, QE_REPORT)
    enclave.take(QE_REPORT_SIZE + P256_PAIR_SIZE)
    enclave.sized(2)
    chain = pcs.read_chain(_certification(enclave, PCK_CHAIN).data)
    return _Quote(padded[: reader.position], version, body, chain)


def _certification(outer: Reader, kind: int) -> Reader:
    expect("certification data type", kind, outer.number(2))
    inner = outer.nested(4)
    if outer.remaining:
        raise InvalidEvidence("the quote has unsigned data after its certification data")
    return inner


def _verify_quote(evidence: TdxEvidence, roots: Roots, at: datetime) -> TdxClaims:
    quote = _parse(evidence.quote)
    chain = verify_chain(quote.chain, roots.intel, at)
    _authority(chain)
    pck = _pck_extension(chain[0])
    collateral, tcb_info, identity = pcs.verify(evidence.collateral, chain, roots, at)
    expect("TCB info for", "TDX", tcb_info.id)
    expect("TCB info for FMSPC", pck.fmspc.hex(), tcb_info.fmspc.lower())
    expect("TCB info for PCE id", pck.pce_id.hex(), tcb_info.pce_id.lower())
    expect("TCB type", 0, tcb_info.tcb_type)  # any other would be compared in another way
    expect("the identity of", "TD_QE", identity.id)
    # dcap-qvl allows for no clock skew.
    latest = max(at, tcb_info.issue_date, identity.issue_date, chain[0].not_valid_before_utc)
    try:
        rating = dcap_qvl.verify_with_root_ca(
            quote.data, collateral, quote.chain[-1], int(latest.timestamp())
        )
    except ValueError as error:
        raise InvalidEvidence(_explain(error, quote, pck, tcb_info)) from None
    return TdxClaims(
        version=quote.version,
        fmspc=pck.fmspc.hex(),
        status=rating.status,
        advisories=rating.advisory_ids,
        evaluation=min(tcb_info.tcb_evaluation_data_number, identity.tcb_evaluation_data_number),
        registers={name: quote.body[field].hex() for name, field in REGISTERS.items()},
        report_data=quote.body[REPORT_DATA].hex(),
    )


def _explain(
    error: ValueError, quote: _Quote, pck: dcap_qvl.PckExtension, tcb_info: pcs.TcbInfo
) -> str:
    """dcap-qvl gives lines of causes, and a backtrace if RUST_BACKTRACE is set."""
    text = str(error).removeprefix("Verification failed: ").partition("Stack backtrace:")[0]
    cause = ": ".join(re.split(r"\s*\n\s*(?:Caused by:\s*)?(?:\d+: )?", text.strip()))
    firmware = _firmware(pck.cpu_svn, pck.pce_svn, quote.body[TEE_TCB_SVN])
    if cause in ATTRIBUTE_FAULTS:
        meaning, expected = ATTRIBUTE_FAULTS[cause]
        return f"{meaning}: expected attributes with {expected}, found {quote.attributes:#x}"
    match cause:
        case "No matching TCB level found":
            oldest = tcb_info.tcb_levels[-1].tcb
            floor = _firmware(
                [component.svn for component in oldest.sgxtcbcomponents],
                oldest.pcesvn,
                [component.svn for component in oldest.tdxtcbcomponents],
            )
            return f"no TCB level matches: expected at least {floor}, found {firmware}"
        case "TCB status is invalid: Revoked":
            return f"Intel has revoked this firmware or its quoting enclave: {firmware}"
        case "Invalid MR service TD":
            found = quote.body[SERVICE_TDS].hex()
            return f"a service TD is bound to this TD: expected none, found {found}"
        case "ISV enclave report signature is invalid":
            return "the quote's signature does not match its contents"
    return f"the quote does not verify: {cause.replace(', got ', ', found ')}"


def _firmware(cpu: Sequence[int], pce: int, tdx: Sequence[int]) -> str:
    def levels(components: Sequence[int]) -> str:
        return re.sub(r"(\.0)+$", "", ".".join(map(str, components)))

    return f"CPU SVN {levels(cpu)}, PCE SVN {pce} and TDX SVN {levels(tdx)}"


def _authority(chain: Sequence[x509.Certificate]) -> PckAuthority:
    names = [name_of(certificate) for certificate in chain]
    if len(names) == 3 and names[0].endswith("SGX PCK Certificate"):
        if names[1].endswith("SGX PCK Platform CA"):
            return "platform"
        if names[1].endswith("SGX PCK Processor CA"):
            return "processor"
    raise InvalidEvidence(f"expected a PCK certificate, its CA and the root, found {names}")


def _pck_extension(certificate: x509.Certificate) -> dcap_qvl.PckExtension:
    with parsing("the PCK certificate"):
        return dcap_qvl.parse_pck_extension_from_pem(certificate.public_bytes(Encoding.PEM))
