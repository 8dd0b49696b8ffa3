"""Certificate revocation lists, as AMD and Intel publish them."""

from collections.abc import Sequence
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.verify.certificates import moment, name_of, parsing, verify_period

Key = rsa.RSAPublicKey | ec.EllipticCurvePublicKey


def verify(
    der: bytes, issuer: x509.Certificate, subjects: Sequence[x509.Certificate], at: datetime
) -> x509.CertificateRevocationList:
    """Check that the list is the issuer's, is current, and names none of the subjects."""
    name = f"the CRL of {name_of(issuer)!r}"
    with parsing(name):
        crl, key = x509.load_der_x509_crl(der), issuer.public_key()
        if not der.endswith(b"\0" + crl.signature):  # cryptography ignores its count of unused bits
            raise InvalidEvidence(f"{name} is malformed")
        if not (
            isinstance(key, Key) and crl.is_signature_valid(key) and crl.issuer == issuer.subject
        ):
            raise InvalidEvidence(f"the CRL is not signed by {name_of(issuer)!r}")
        verify_period(name, crl.last_update_utc, crl.next_update_utc, at)
        for subject in subjects:
            entry = crl.get_revoked_certificate_by_serial_number(subject.serial_number)
            if entry is not None:
                since = moment(entry.revocation_date_utc)
                raise InvalidEvidence(f"{name_of(subject)!r} was revoked at {since}")
    return crl
