"""Certificate chains, lifetimes, and the P-384 signatures that AMD and NVIDIA use."""

import hashlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.utils import CryptographyDeprecationWarning

from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import MAX_CHAIN_LENGTH

MAX_CERTIFICATE_BYTES = 8 << 10
CLOCK_SKEW = timedelta(minutes=5)  # revocation data may be newer than the verifier's clock

# AMD gives every chip's certificate the serial number 0.
warnings.filterwarnings("ignore", "Parsed a serial number", CryptographyDeprecationWarning)
warnings.filterwarnings("ignore", "Attribute's length", UserWarning, __name__)  # a damaged name


@contextmanager
def parsing(subject: str) -> Iterator[None]:
    """cryptography parses lazily, so reading any field of an X.509 object can raise these."""
    try:
        yield
    except (
        KeyError,
        TypeError,
        ValueError,
        UnsupportedAlgorithm,
        x509.DuplicateExtension,
        x509.InvalidVersion,
        x509.UnsupportedGeneralNameType,
    ):
        raise InvalidEvidence(f"{subject} is malformed") from None


def fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()


def load(der: bytes) -> x509.Certificate:
    if len(der) > MAX_CERTIFICATE_BYTES:
        raise InvalidEvidence(f"a certificate is larger than {MAX_CERTIFICATE_BYTES >> 10} KiB")
    with parsing("a certificate"):
        return x509.load_der_x509_certificate(der)


def read_certificates(file: bytes) -> list[bytes]:
    """DER of each certificate in a PEM file, or of the one in a DER file."""
    with parsing("a certificate"):
        found = x509.load_pem_x509_certificates(file) if b"-----BEGIN" in file else [load(file)]
    return [certificate.public_bytes(Encoding.DER) for certificate in found]


def name_of(certificate: x509.Certificate) -> str:
    with parsing("a certificate"):
        names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        return str(names[0].value) if names else certificate.subject.rfc4514_string()


def verify_chain(
    chain: Sequence[bytes], roots: Collection[str], at: datetime
) -> list[x509.Certificate]:
    """Check a DER chain, leaf first, up to a pinned root."""
    if not 2 <= len(chain) <= MAX_CHAIN_LENGTH:
        raise InvalidEvidence(f"a chain has 2 to {MAX_CHAIN_LENGTH} certificates, not {len(chain)}")
    if (root := fingerprint(chain[-1])) not in roots:
        expected = " or ".join(sorted(roots)) or "none"
        raise InvalidEvidence(f"an untrusted root: expected {expected}, found {root}")
    certificates = [load(der) for der in chain]
    for authorities_below, (subject, issuer) in reversed(list(enumerate(pairwise(certificates)))):
        verify_issued(subject, issuer, authorities_below)
    for certificate in certificates:
        verify_dates(certificate, at)
    return certificates


@lru_cache(maxsize=128)  # chains share their upper links, and the answer does not depend on time
def verify_issued(subject: x509.Certificate, issuer: x509.Certificate, below: int = 0) -> None:
    with parsing("a certificate"):
        try:
            # cryptography ignores the byte before a signature, its count of unused bits.
            whole_bytes = subject.public_bytes(Encoding.DER).endswith(b"\0" + subject.signature)
            if subject.issuer != issuer.subject or not whole_bytes:
                raise InvalidSignature
            subject.verify_directly_issued_by(issuer)
            limits = issuer.extensions.get_extension_for_class(x509.BasicConstraints).value
            usage = issuer.extensions.get_extension_for_class(x509.KeyUsage).value
            depth_allowed = limits.path_length is None or below <= limits.path_length
            may_issue = limits.ca and usage.key_cert_sign and depth_allowed
        except InvalidSignature:
            message = f"{name_of(subject)!r} is not signed by {name_of(issuer)!r}"
            raise InvalidEvidence(message) from None
        except x509.ExtensionNotFound:
            may_issue = False
    if not may_issue:
        raise InvalidEvidence(f"{name_of(issuer)!r} may not issue certificates")


def verify_dates(certificate: x509.Certificate, at: datetime) -> None:
    with parsing("a certificate"):
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    verify_period(f"the certificate {name_of(certificate)!r}", start, end, at)


def verify_period(subject: str, start: datetime, end: datetime | None, at: datetime) -> None:
    if end is None:
        raise InvalidEvidence(f"{subject} does not say when it expires")
    if at > end or start - at > CLOCK_SKEW:
        state = "has expired" if at > end else "is not yet valid"
        period = f"{moment(start)} to {moment(end)}"
        raise InvalidEvidence(
            f"{subject} {state}: expected a time from {period}, found {moment(at)}"
        )


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M}Z"


def verify_report_signature(signer: x509.Certificate, r: int, s: int, signed: bytes) -> None:
    with parsing("a certificate"):
        key = signer.public_key()
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        raise InvalidEvidence("the leaf certificate's key is not P-384")
    try:
        key.verify(encode_dss_signature(r, s), signed, ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        raise InvalidEvidence("the report's signature does not match its contents") from None
