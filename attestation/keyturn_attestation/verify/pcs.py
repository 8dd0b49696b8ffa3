"""Collateral from Intel's provisioning certification service, in dcap-qvl's JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import dcap_qvl  # type: ignore[import-untyped]
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from keyturn_attestation.claims import Roots
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.verify import crl
from keyturn_attestation.verify.certificates import (
    load,
    name_of,
    parsing,
    read_certificates,
    verify_chain,
    verify_period,
)
from keyturn_attestation.verify.checklist import expect

MAX_COLLATERAL_BYTES = 512 << 10
SIGNATURE_SIZE = 64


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


class Issued(_IntelJson):
    id: str
    issue_date: AwareDatetime
    next_update: AwareDatetime
    tcb_evaluation_data_number: int


class TcbInfo(Issued):
    fmspc: str
    pce_id: str
    tcb_type: int
    tcb_levels: Annotated[list[_Level], Field(min_length=1)]


def verify(
    text: str, pck_chain: Sequence[x509.Certificate], roots: Roots, at: datetime
) -> tuple[dcap_qvl.QuoteCollateralV3, TcbInfo, Issued]:
    if len(text) > MAX_COLLATERAL_BYTES:
        raise InvalidEvidence(f"the collateral is larger than {MAX_COLLATERAL_BYTES >> 10} KiB")
    with parsing("Intel's collateral"):
        given = dcap_qvl.QuoteCollateralV3.from_json(text)
    tcb_chain, identity_chain, crl_chain = (
        verify_chain(read_chain(pem.encode()), roots.intel, at)
        for pem in (
            given.tcb_info_issuer_chain,
            given.qe_identity_issuer_chain,
            given.pck_crl_issuer_chain,
        )
    )
    tcb_info = verify_signed(
        "Intel's TCB info", TcbInfo, given.tcb_info, given.tcb_info_signature, tcb_chain, at
    )
    identity = verify_signed(
        "Intel's QE identity",
        Issued,
        given.qe_identity,
        given.qe_identity_signature,
        identity_chain,
        at,
    )
    pck, authority, root = pck_chain
    expect("the CRL of", repr(name_of(authority)), repr(name_of(crl_chain[0])))
    crl.verify(given.root_ca_crl, root, [authority, tcb_chain[0], identity_chain[0]], at)
    crl.verify(given.pck_crl, authority, [pck], at)
    # Built anew, without any pck_certificate_chain, which dcap-qvl would prefer to the quote's.
    checked = dcap_qvl.QuoteCollateralV3(
        pck_crl_issuer_chain=to_pem(crl_chain),
        root_ca_crl=given.root_ca_crl,
        pck_crl=given.pck_crl,
        tcb_info_issuer_chain=to_pem(tcb_chain),
        tcb_info=given.tcb_info,
        tcb_info_signature=given.tcb_info_signature,
        qe_identity_issuer_chain=to_pem(identity_chain),
        qe_identity=given.qe_identity,
        qe_identity_signature=given.qe_identity_signature,
    )
    return checked, tcb_info, identity


def verify_signed[Kind: Issued](
    subject: str,
    model: type[Kind],
    text: str,
    signature: bytes,
    chain: Sequence[x509.Certificate],
    at: datetime,
) -> Kind:
    """dcap-qvl takes any leaf for the signer, so one leaked PCK key could rate its own firmware."""
    signer = name_of(chain[0])
    if len(chain) != 2 or not signer.endswith("SGX TCB Signing"):
        raise InvalidEvidence(f"{subject}: expected the root's TCB signing key, found {signer!r}")
    r, s = (int.from_bytes(half, "big") for half in (signature[:32], signature[32:]))
    with parsing(subject):
        try:
            if len(signature) != SIGNATURE_SIZE:
                raise InvalidSignature
            algorithm = ec.ECDSA(hashes.SHA256())
            _key(chain[0]).verify(encode_dss_signature(r, s), text.encode(), algorithm)
        except InvalidSignature:
            raise InvalidEvidence(f"{subject} is not signed by {signer!r}") from None
        document = model.model_validate_json(text)
    verify_period(subject, document.issue_date, document.next_update, at)
    return document


def read_chain(pem: bytes) -> list[bytes]:
    """PEM and nothing else, since dcap-qvl reads blocks that cryptography passes over."""

    def unwrapped(text: bytes) -> bytes:
        return text.removesuffix(b"\0").replace(b"\r\n", b"").replace(b"\n", b"")

    chain = read_certificates(pem)
    if unwrapped(pem) != unwrapped(to_pem([load(der) for der in chain]).encode()):
        raise InvalidEvidence("a chain has unsigned data among its certificates")
    return chain


def _key(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    if not isinstance(key := certificate.public_key(), ec.EllipticCurvePublicKey):
        raise InvalidEvidence(f"{name_of(certificate)!r} has no ECDSA key")
    return key


def to_pem(chain: Sequence[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in chain)
