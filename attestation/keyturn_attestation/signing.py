"""Signing with a key, as `cosign sign-blob --key` does without a transparency log."""

import base64
import hashlib
import json

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keyturn_attestation.claims import Manifest
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.verify.bundles import CURVE_HASHES, key_hint

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def sign(manifest: Manifest, key: SigningKey) -> SignedManifest:
    text = manifest_file(manifest)
    if isinstance(key, rsa.RSAPrivateKey):
        algorithm: hashes.HashAlgorithm = hashes.SHA256()
        signature = key.sign(text, padding.PKCS1v15(), algorithm)
    else:
        algorithm = CURVE_HASHES[key.key_size]
        signature = key.sign(text, ec.ECDSA(algorithm))
    digest = hashlib.new(algorithm.name, text).digest()
    bundle = {
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {"publicKey": {"hint": key_hint(key.public_key())}},
        "messageSignature": {
            "messageDigest": {"algorithm": f"SHA2_{len(digest) * 8}", "digest": _base64(digest)},
            "signature": _base64(signature),
        },
    }
    return SignedManifest(manifest=text, bundle=json.dumps(bundle).encode())


def manifest_file(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=2).encode() + b"\n"


def public_pem(key: PrivateKeyTypes) -> str:
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
