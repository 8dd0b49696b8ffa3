"""A release's maker, whose key the simulator keeps as DER."""

from keyturn_attestation import signing
from keyturn_attestation.claims import Manifest
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.simulate.pki import load_key


def sign(manifest: Manifest, key: bytes) -> SignedManifest:
    return signing.sign(manifest, load_key(key))


def public_pem(key: bytes) -> str:
    return signing.public_pem(load_key(key))
