"""The release manifest that the settings name."""

from pathlib import Path

from keyturn.errors import InputError
from keyturn.files import read_signed_manifest
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.verify import bundles, release


def read_release(path: Path) -> SignedManifest:
    """Anyone can fetch evidence, so the host must not be able to name just any file."""
    signed = read_signed_manifest(path)
    try:
        release.parse_unverified(signed.manifest)
        bundles.parse_unverified(signed.bundle)
    except InvalidEvidence as error:
        raise InputError(f"{path}: {error}") from None
    return signed
