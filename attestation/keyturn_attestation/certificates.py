"""Certificate chains and the P-384 signatures that both vendors use."""

import hashlib
import warnings
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files
from itertools import pairwise

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.utils import CryptographyDeprecationWarning

from keyturn_attestation.claims import Roots
from keyturn_attestation.errors import InvalidEvidence

MAX_CHAIN_LENGTH = 8

_UNUSABLE = (
    KeyError,
    TypeError,
    ValueError,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)


def fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()


@cache
def vendor_roots() -> Roots:
    def shipped(*names: str) -> frozenset[str]:
        folder = files("keyturn_attestation") / "roots"
        roots = (x509.load_pem_x509_certificate((folder / name).read_bytes()) for name in names)
        return frozenset(fingerprint(root.public_bytes(Encoding.DER)) for root in roots)

    return Roots(
        amd=shipped("amd-milan.pem", "amd-genoa.pem", "amd-turin.pem"),
        nvidia=shipped("nvidia-device.pem"),
        simulated=False,
    )


def verify_chain(
    chain: Sequence[bytes], roots: Collection[str], at: datetime
) -> ec.EllipticCurvePublicKey:
    """Check a DER chain, leaf first, up to a pinned root, and return the leaf's key."""
    if not 2 <= len(chain) <= MAX_CHAIN_LENGTH:
        raise InvalidEvidence(f"a chain has 2 to {MAX_CHAIN_LENGTH} certificates, not {len(chain)}")
    if (root := fingerprint(chain[-1])) not in roots:
        raise InvalidEvidence(f"the chain ends in an untrusted root, {root}")
    try:
        with warnings.catch_warnings():
            # AMD gives every chip's certificate the serial number 0.
            warnings.simplefilter("ignore", CryptographyDeprecationWarning)
            certificates = [x509.load_der_x509_certificate(der) for der in chain]
        for authorities_below, (subject, issuer) in enumerate(pairwise(certificates)):
            _verify_link(subject, issuer, authorities_below)
        for certificate in certificates:
            _verify_dates(certificate, at)
        key = certificates[0].public_key()
    except InvalidSignature:
        raise InvalidEvidence("a certificate is not signed by the next in the chain") from None
    except _UNUSABLE:
        raise InvalidEvidence("a certificate is malformed, or out of place in the chain") from None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        raise InvalidEvidence("the leaf certificate's key is not P-384")
    return key


def verify_signature(key: ec.EllipticCurvePublicKey, r: int, s: int, signed: bytes) -> None:
    try:
        key.verify(encode_dss_signature(r, s), signed, ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        raise InvalidEvidence("the report's signature does not match its contents") from None


def _verify_link(subject: x509.Certificate, issuer: x509.Certificate, below: int) -> None:
    subject.verify_directly_issued_by(issuer)
    try:
        limits = issuer.extensions.get_extension_for_class(x509.BasicConstraints).value
        usage = issuer.extensions.get_extension_for_class(x509.KeyUsage).value
        depth_allowed = limits.path_length is None or below <= limits.path_length
        may_issue = limits.ca and usage.key_cert_sign and depth_allowed
    except x509.ExtensionNotFound:
        may_issue = False
    if not may_issue:
        raise InvalidEvidence(f"{issuer.subject.rfc4514_string()!r} may not issue certificates")


def _verify_dates(certificate: x509.Certificate, at: datetime) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= at <= end:
        raise InvalidEvidence(
            f"{certificate.subject.rfc4514_string()!r} is valid from {start:%Y-%m-%d} "
            f"to {end:%Y-%m-%d}, not on {at:%Y-%m-%d}"
        )
