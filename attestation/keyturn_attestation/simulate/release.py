"""A release's maker, who signs as `cosign sign-blob --key` does without a transparency log."""

import base64
import hashlib
import json

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keyturn_attestation.claims import Manifest
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.simulate.pki import load_key
from keyturn_attestation.verify.bundles import CURVE_HASHES, key_hint


def sign(manifest: Manifest, key: bytes) -> SignedManifest:
    signer = load_key(key)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    text = manifest.model_dump_json(indent=2).encode() + b"\n"
    algorithm = CURVE_HASHES[signer.key_size]
    digest = hashlib.new(algorithm.name, text).digest()
    bundle = {
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {"publicKey": {"hint": key_hint(signer.public_key())}},
        "messageSignature": {
            "messageDigest": {"algorithm": f"SHA2_{len(digest) * 8}", "digest": _base64(digest)},
            "signature": _base64(signer.sign(text, ec.ECDSA(algorithm))),
        },
    }
    return SignedManifest(manifest=text, bundle=json.dumps(bundle).encode())


def public_pem(key: bytes) -> str:
    public = load_key(key).public_key()
    return public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
