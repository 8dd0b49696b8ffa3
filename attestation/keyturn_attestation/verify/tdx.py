"""Intel TDX quotes, versions 4 and 5, and the collateral from Intel's PCS.

dcap-qvl checks the quote's signatures, the quoting enclave, the TDX module, the TD's attributes
and the TCB level. A panic in it ends the process, so it gets only a quote whose framing is exact,
and certificates and collateral that are already known to be Intel's.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, TypeVar

import dcap_qvl  # type: ignore[import-untyped]
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from keyturn_attestation.claims import Roots, TdxClaims
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import TdxEvidence
from keyturn_attestation.verify import crl, event_log
from keyturn_attestation.verify.certificates import (
    load,
    name_of,
    parsing,
    read_certificates,
    verify_chain,
    verify_period,
)
from keyturn_attestation.verify.checklist import Checklist, verify_binding
from keyturn_attestation.verify.reader import Reader

MAX_QUOTE_BYTES = 64 << 10  # with its padding
MAX_COLLATERAL_BYTES = 512 << 10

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


class _IntelJson(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)


class _Component(_IntelJson):
    svn: int


class _Tcb(_IntelJson):
    sgxtcbcomponents: list[_Component]
    tdxtcbcomponents: list[_Component] = []
    pcesvn: int


class _Level(_IntelJson):
    tcb: _Tcb


class _Issued(_IntelJson):
    id: str
    issue_date: AwareDatetime
    next_update: AwareDatetime
    tcb_evaluation_data_number: int


class _TcbInfo(_Issued):
    fmspc: str
    pce_id: str
    tcb_type: int
    tcb_levels: Annotated[list[_Level], Field(min_length=1)]


Issued = TypeVar("Issued", bound=_Issued)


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
    _expect("attestation key type", ECDSA_P256, key_type)
    reader.take(40)
    if version == 4:
        body = reader.take(BODY_SIZES[2])
    else:
        if (body_type := reader.number(2)) not in BODY_SIZES:
            raise InvalidEvidence(f"expected a TD's body, of type 2 to 4, found type {body_type}")
        body = reader.sized(4)
        _expect("body size", BODY_SIZES[body_type], len(body))
    signatures = reader.nested(4)
    if any(padded[reader.position :]):
        raise InvalidEvidence("the quote has unsigned data after its end")
    signatures.take(2 * P256_PAIR_SIZE)
    enclave = _certification(signatures, QE_REPORT)
    enclave.take(QE_REPORT_SIZE + P256_PAIR_SIZE)
    enclave.sized(2)
    chain = _read_chain(_certification(enclave, PCK_CHAIN).data)
    return _Quote(padded[: reader.position], version, body, chain)


def _certification(outer: Reader, kind: int) -> Reader:
    _expect("certification data type", kind, outer.number(2))
    inner = outer.nested(4)
    if outer.remaining:
        raise InvalidEvidence("the quote has unsigned data after its certification data")
    return inner


def _read_chain(pem: bytes) -> list[bytes]:
    """PEM and nothing else, since dcap-qvl reads blocks that cryptography passes over."""

    def unwrapped(text: bytes) -> bytes:
        return text.removesuffix(b"\0").replace(b"\r\n", b"").replace(b"\n", b"")

    chain = read_certificates(pem)
    if unwrapped(pem) != unwrapped(_pem([load(der) for der in chain]).encode()):
        raise InvalidEvidence("a chain has unsigned data among its certificates")
    return chain


def _verify_quote(evidence: TdxEvidence, roots: Roots, at: datetime) -> TdxClaims:
    quote = _parse(evidence.quote)
    chain = verify_chain(quote.chain, roots.intel, at)
    _authority(chain)
    pck = _pck_extension(chain[0])
    collateral, tcb_info, identity = _verify_collateral(evidence.collateral, chain, roots, at)
    _expect("TCB info for", "TDX", tcb_info.id)
    _expect("TCB info for FMSPC", pck.fmspc.hex(), tcb_info.fmspc.lower())
    _expect("TCB info for PCE id", pck.pce_id.hex(), tcb_info.pce_id.lower())
    _expect("TCB type", 0, tcb_info.tcb_type)  # any other would be compared in another way
    _expect("the identity of", "TD_QE", identity.id)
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


def _verify_collateral(
    text: str, pck_chain: Sequence[x509.Certificate], roots: Roots, at: datetime
) -> tuple[dcap_qvl.QuoteCollateralV3, _TcbInfo, _Issued]:
    if len(text) > MAX_COLLATERAL_BYTES:
        raise InvalidEvidence(f"the collateral is larger than {MAX_COLLATERAL_BYTES >> 10} KiB")
    with parsing("Intel's collateral"):
        given = dcap_qvl.QuoteCollateralV3.from_json(text)
    tcb_chain, identity_chain, crl_chain = (
        verify_chain(_read_chain(pem.encode()), roots.intel, at)
        for pem in (
            given.tcb_info_issuer_chain,
            given.qe_identity_issuer_chain,
            given.pck_crl_issuer_chain,
        )
    )
    tcb_info = _verify_signed(
        "Intel's TCB info", _TcbInfo, given.tcb_info, given.tcb_info_signature, tcb_chain, at
    )
    identity = _verify_signed(
        "Intel's QE identity",
        _Issued,
        given.qe_identity,
        given.qe_identity_signature,
        identity_chain,
        at,
    )
    pck, authority, root = pck_chain
    _expect("the CRL of", repr(name_of(authority)), repr(name_of(crl_chain[0])))
    crl.verify(given.root_ca_crl, root, [authority, tcb_chain[0], identity_chain[0]], at)
    crl.verify(given.pck_crl, authority, [pck], at)
    # Built anew, without any pck_certificate_chain, which dcap-qvl would prefer to the quote's.
    checked = dcap_qvl.QuoteCollateralV3(
        pck_crl_issuer_chain=_pem(crl_chain),
        root_ca_crl=given.root_ca_crl,
        pck_crl=given.pck_crl,
        tcb_info_issuer_chain=_pem(tcb_chain),
        tcb_info=given.tcb_info,
        tcb_info_signature=given.tcb_info_signature,
        qe_identity_issuer_chain=_pem(identity_chain),
        qe_identity=given.qe_identity,
        qe_identity_signature=given.qe_identity_signature,
    )
    return checked, tcb_info, identity


def _verify_signed(
    subject: str,
    model: type[Issued],
    text: str,
    signature: bytes,
    chain: Sequence[x509.Certificate],
    at: datetime,
) -> Issued:
    """dcap-qvl takes any leaf for the signer, so one leaked PCK key could rate its own firmware."""
    signer = name_of(chain[0])
    if len(chain) != 2 or not signer.endswith("SGX TCB Signing"):
        raise InvalidEvidence(f"{subject}: expected the root's TCB signing key, found {signer!r}")
    r, s = (int.from_bytes(half, "big") for half in (signature[:32], signature[32:]))
    with parsing(subject):
        try:
            if len(signature) != P256_PAIR_SIZE:
                raise InvalidSignature
            algorithm = ec.ECDSA(hashes.SHA256())
            _key(chain[0]).verify(encode_dss_signature(r, s), text.encode(), algorithm)
        except InvalidSignature:
            raise InvalidEvidence(f"{subject} is not signed by {signer!r}") from None
        document = model.model_validate_json(text)
    verify_period(subject, document.issue_date, document.next_update, at)
    return document


def _explain(
    error: ValueError, quote: _Quote, pck: dcap_qvl.PckExtension, tcb_info: _TcbInfo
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


def _key(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    if not isinstance(key := certificate.public_key(), ec.EllipticCurvePublicKey):
        raise InvalidEvidence(f"{name_of(certificate)!r} has no ECDSA key")
    return key


def _pem(chain: Sequence[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in chain)


def _expect(subject: str, expected: object, found: object) -> None:
    if found != expected:
        raise InvalidEvidence(f"expected {subject} {expected}, found {found}")
