"""Keyless Sigstore signatures: Fulcio's certificate, the logs' proofs, and the time of signing."""

from functools import cache, lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat import asn1
from sigstore.models import Bundle, TrustedRoot
from sigstore.verify import Verifier, policy

from keyturn_attestation import roots
from keyturn_attestation.claims import Identity
from keyturn_attestation.errors import InvalidEvidence

ROOT = Path(roots.__file__).with_name("sigstore.json")
ISSUER = x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.8")
REPOSITORY = x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.12")
OLD_ISSUER = x509.ObjectIdentifier("1.3.6.1.4.1.57264.1.1")  # bare text, not DER


@lru_cache(maxsize=16)  # a bundle proves when it was signed, so the answer does not depend on time
def signer(content: bytes | tuple[str, bytes], bundle: bytes, root: Path) -> Identity:
    """Who signed `content`: a file, or a DSSE envelope's type and payload."""
    verifier = _verifier(root)
    try:
        parsed = Bundle.from_json(bundle)
        identity = _identity(parsed.signing_certificate)
        named = policy.Identity(identity=identity.name)
        if isinstance(content, bytes):
            verifier.verify_artifact(content, parsed, named)
        elif verifier.verify_dsse(parsed, named) != content:
            raise ValueError("the envelope can be read in two ways")
    except Exception as error:  # sigstore lets the errors of its many parsers through
        cause = " ".join(str(error).split())[:200]
        raise InvalidEvidence(f"the keyless signature does not hold: {cause}") from None
    return identity


@cache
def _verifier(root: Path) -> Verifier:
    """Unlike `Verifier.production`, this uses neither the network nor a cache folder."""
    return Verifier(trusted_root=TrustedRoot.from_file(str(root)))


def _identity(certificate: x509.Certificate) -> Identity:
    (name,) = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    values = {extension.oid: extension.value for extension in certificate.extensions}
    texts = {
        oid: asn1.decode_der(str, values[oid].public_bytes())
        for oid in (ISSUER, REPOSITORY)
        if oid in values
    }
    issuer = texts.get(ISSUER) or values[OLD_ISSUER].public_bytes().decode()
    return Identity(name=name.value, issuer=issuer, repository=texts.get(REPOSITORY))
