"""OCSP answers (RFC 6960) that travel with the evidence. They are fresh by date, not by nonce."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import pairwise

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import ocsp
from cryptography.x509.oid import ExtendedKeyUsageOID

from keyturn_attestation.errors import InvalidEvidence, NotGiven
from keyturn_attestation.verify.certificates import (
    load,
    moment,
    name_of,
    parsing,
    verify_dates,
    verify_issued,
    verify_period,
)

MAX_ANSWER_BYTES = 16 << 10
SIGNATURE_HASHES = {
    x509.SignatureAlgorithmOID.ECDSA_WITH_SHA256: hashes.SHA256(),
    x509.SignatureAlgorithmOID.ECDSA_WITH_SHA384: hashes.SHA384(),
    x509.SignatureAlgorithmOID.ECDSA_WITH_SHA512: hashes.SHA512(),
}

Pair = tuple[x509.Certificate, x509.Certificate]  # a certificate and its issuer


@dataclass(frozen=True, eq=False)
class _Answer:
    response: ocsp.OCSPResponse
    entries: list[ocsp.OCSPSingleResponse]
    responder: x509.Certificate | None  # none is enclosed where the issuer signs for itself


def pairs(chain: Sequence[bytes], *, device: bool) -> list[Pair]:
    """What needs an answer. A GPU issues its own leaf, which NVIDIA therefore does not know."""
    return list(pairwise(map(load, chain[1:] if device else chain)))


def request(
    certificate: x509.Certificate,
    issuer: x509.Certificate,
    algorithm: hashes.HashAlgorithm | None = None,
) -> ocsp.OCSPRequest:
    builder = ocsp.OCSPRequestBuilder()
    return builder.add_certificate(certificate, issuer, algorithm or hashes.SHA384()).build()


def verify(needed: Sequence[Pair], answers: Sequence[bytes], at: datetime) -> str:
    """Every answer about these certificates must be good. Those about others are passed over."""
    parsed = [_parse(der) for der in answers]
    faults, missing = [], []
    for certificate, issuer in needed:
        try:
            entries = signed_entries((certificate, issuer), answers, at)
            for entry in entries:
                _verify_good(entry, at)
            if not entries:
                missing.append(repr(name_of(certificate)))
        except InvalidEvidence as error:
            faults.append(f"{name_of(certificate)!r}: {error}")
    if faults:
        raise InvalidEvidence("; ".join(faults))
    if missing:
        for answer in parsed:  # one whose certificate id was altered is forged, not absent
            if answer.responder:
                _verify_signature(answer, answer.responder)
        raise NotGiven(f"no OCSP answer was given for {', '.join(missing)}")
    return f"none of {len(needed)} certificates is revoked"


def signed_entries(
    pair: Pair, answers: Sequence[bytes], at: datetime
) -> list[ocsp.OCSPSingleResponse]:
    """What the issuer's responder says of the certificate, whatever the status and its dates."""
    found = []
    with parsing("an OCSP answer"):
        for answer in map(_parse, answers):
            if entries := [entry for entry in answer.entries if _is_about(entry, *pair)]:
                _verify_signer(answer, pair[1], at)
                found += entries
    return found


def is_responder(certificate: x509.Certificate) -> bool:
    with parsing("a certificate"):
        return any(
            isinstance(extension.value, x509.ExtendedKeyUsage)
            and ExtendedKeyUsageOID.OCSP_SIGNING in extension.value
            for extension in certificate.extensions
        )


@lru_cache(maxsize=64)  # chains and GPUs share answers
def _parse(der: bytes) -> _Answer:
    if len(der) > MAX_ANSWER_BYTES:
        raise InvalidEvidence(f"an OCSP answer is larger than {MAX_ANSWER_BYTES >> 10} KiB")
    with parsing("an OCSP answer"):
        response = ocsp.load_der_ocsp_response(der)
        if (status := response.response_status) is not ocsp.OCSPResponseStatus.SUCCESSFUL:
            raise InvalidEvidence(f"expected an OCSP answer, found the error {status.name}")
        if b"\0" + response.signature not in der:  # cryptography ignores its count of unused bits
            raise InvalidEvidence("an OCSP answer's signature is malformed")
        enclosed = response.certificates
        responder = next((each for each in enclosed if _names(response, each)), None)
        if enclosed and responder is None:
            raise InvalidEvidence("an OCSP answer does not enclose the responder that it names")
        return _Answer(response, list(response.responses), responder)


def _names(response: ocsp.OCSPResponse, responder: x509.Certificate) -> bool:
    key_hash = x509.SubjectKeyIdentifier.from_public_key(responder.public_key()).digest
    return response.responder_key_hash == key_hash or response.responder_name == responder.subject


def _verify_good(entry: ocsp.OCSPSingleResponse, at: datetime) -> None:
    with parsing("an OCSP answer"):
        if entry.certificate_status is not ocsp.OCSPCertStatus.GOOD:
            raise InvalidEvidence(f"expected the OCSP status good, found {_status(entry)}")
        verify_period("the OCSP answer", entry.this_update_utc, entry.next_update_utc, at)


def _is_about(
    entry: ocsp.OCSPSingleResponse, certificate: x509.Certificate, issuer: x509.Certificate
) -> bool:
    if entry.serial_number != certificate.serial_number:
        return False
    asked = request(certificate, issuer, entry.hash_algorithm)
    return (
        entry.issuer_name_hash == asked.issuer_name_hash
        and entry.issuer_key_hash == asked.issuer_key_hash
    )


def _status(entry: ocsp.OCSPSingleResponse) -> str:
    if (since := entry.revocation_time_utc) is None:
        return "unknown"
    reason = entry.revocation_reason or x509.ReasonFlags.unspecified
    return f"revoked at {moment(since)} ({reason.value})"


def _verify_signer(answer: _Answer, issuer: x509.Certificate, at: datetime) -> None:
    signer = answer.responder or issuer
    if signer != issuer:
        verify_issued(signer, issuer)
        if not is_responder(signer):
            raise InvalidEvidence(f"{name_of(signer)!r} may not sign OCSP answers")
        verify_dates(signer, at)
    _verify_signature(answer, signer)


@lru_cache(maxsize=64)
def _verify_signature(answer: _Answer, signer: x509.Certificate) -> None:
    response = answer.response
    with parsing("an OCSP answer"):
        key, digest = signer.public_key(), SIGNATURE_HASHES.get(response.signature_algorithm_oid)
        if digest is None or not isinstance(key, ec.EllipticCurvePublicKey):
            raise InvalidEvidence("an OCSP answer is not signed with ECDSA and SHA-2")
        try:
            key.verify(response.signature, response.tbs_response_bytes, ec.ECDSA(digest))
        except InvalidSignature:
            raise InvalidEvidence(f"an OCSP answer is not signed by {name_of(signer)!r}") from None
