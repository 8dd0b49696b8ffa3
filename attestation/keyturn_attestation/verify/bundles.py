"""Sigstore bundles: a signature over a file, or over an in-toto statement that names it.

A pinned key needs no transparency log to vouch for it, so only keyless bundles' logs are checked.
"""

import base64
import codecs
import hashlib
from contextlib import suppress
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from keyturn_attestation.claims import Document, Identity, Signers
from keyturn_attestation.errors import InvalidEvidence

MAX_JSON_BYTES = 256 << 10
IN_TOTO = "application/vnd.in-toto+json"
CURVE_HASHES = {256: hashes.SHA256(), 384: hashes.SHA384(), 521: hashes.SHA512()}


class _Part(Document):
    model_config = ConfigDict(extra="ignore", alias_generator=to_camel)


class _Digest(_Part):
    algorithm: Literal["SHA2_256", "SHA2_384", "SHA2_512"]
    digest: bytes


class _MessageSignature(_Part):
    message_digest: _Digest | None = None
    signature: bytes


class _Signature(_Part):
    sig: bytes


class _Envelope(_Part):
    payload: bytes
    payload_type: str
    signatures: tuple[_Signature]


class _KeyHint(_Part):
    hint: str = ""


class _Material(_Part):
    public_key: _KeyHint | None = None


class _Bundle(_Part):
    media_type: str = Field(
        pattern=r"^application/vnd\.dev\.sigstore\.bundle(\+json;version=0\.[123]|\.v0\.3\+json)$"
    )
    verification_material: _Material
    message_signature: _MessageSignature | None = None
    dsse_envelope: _Envelope | None = None


class _Subject(_Part):
    digest: dict[str, str]


class _Statement(_Part):
    kind: Literal["https://in-toto.io/Statement/v0.1", "https://in-toto.io/Statement/v1"] = Field(
        alias="_type"
    )
    subject: list[_Subject]


def parse_unverified(bundle: bytes) -> _Bundle:
    if b'"base64Signature"' in bundle:
        raise InvalidEvidence("the bundle is in cosign's old format; sign with --new-bundle-format")
    return read_json("the Sigstore bundle", bundle, _Bundle)


def verify_signature(artifact: bytes, bundle: bytes, signers: Signers) -> str:
    """Says who signed, or raises InvalidEvidence."""
    parts = parse_unverified(bundle)
    signed, signature = _signed_content(artifact, parts)
    keys = [formats.load_pem_public_key(pem.encode()) for pem in signers.keys]
    if named := parts.verification_material.public_key:
        if key := next((key for key in keys if _signs(key, signature, signed)), None):
            return f"signed by key {key_hint(key)}"
        if named.hint in map(key_hint, keys):
            raise InvalidEvidence(f"the signature by key {named.hint} does not match what it signs")
        found = f"key {named.hint[:80] or 'without a name'}"
    else:
        from keyturn_attestation.verify import keyless  # sigstore is slow to import

        envelope = parts.dsse_envelope
        content = (envelope.payload_type, envelope.payload) if envelope else artifact
        identity = keyless.signer(content, bundle.removeprefix(codecs.BOM_UTF8), keyless.ROOT)
        found = _shown(identity)
        if any(who.admits(identity) for who in signers.identities):
            return f"signed by {found}"
    expected = [*map(_shown, signers.identities), *(f"key {key_hint(key)}" for key in keys)]
    raise InvalidEvidence(
        f"another signer: expected {' or '.join(expected) or 'none'}, found {found}"
    )


def key_hint(key: PublicKeyTypes) -> str:
    """As cosign names a key in a bundle."""
    der = key.public_bytes(formats.Encoding.DER, formats.PublicFormat.SubjectPublicKeyInfo)
    return base64.b64encode(hashlib.sha256(der).digest()).decode()


def read_json[Model: BaseModel](subject: str, data: bytes, model: type[Model]) -> Model:
    if len(data) > MAX_JSON_BYTES:
        raise InvalidEvidence(f"{subject} is larger than {MAX_JSON_BYTES >> 10} KiB")
    try:
        return model.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))[:80]
        cause = fault["msg"].removeprefix("Value error, ")
        raise InvalidEvidence(
            ": ".join(filter(None, [f"{subject} is malformed", place, cause]))
        ) from None


def _signed_content(artifact: bytes, bundle: _Bundle) -> tuple[bytes, bytes]:
    """The bytes that are signed, once they are known to stand for `artifact`, and the signature."""
    match bundle.message_signature, bundle.dsse_envelope:
        case _MessageSignature(message_digest=named, signature=signature), None:
            if named:
                _verify_named(artifact, f"sha{named.algorithm[-3:]}", [named.digest.hex()])
            return artifact, signature
        case None, _Envelope(payload_type=kind, payload=payload, signatures=(only,)):
            if kind != IN_TOTO:
                raise InvalidEvidence(f"expected a payload of type {IN_TOTO}, found {kind[:80]}")
            subjects = read_json("the in-toto statement", payload, _Statement).subject
            digests = [subject.digest.get("sha256", "").lower() for subject in subjects]
            _verify_named(artifact, "sha256", digests)
            signed = b"DSSEv1 %d %b %d %b" % (len(kind), kind.encode(), len(payload), payload)
            return signed, only.sig
    raise InvalidEvidence("the Sigstore bundle should hold one message signature or DSSE envelope")


def _verify_named(artifact: bytes, algorithm: str, digests: list[str]) -> None:
    if (digest := hashlib.new(algorithm, artifact).hexdigest()) not in digests:
        found = ", ".join(filter(None, digests))[:400] or "none"
        raise InvalidEvidence(
            "the bundle is for another file, or the file has changed (line endings count): "
            f"expected {algorithm} {digest}, found {found}"
        )


def _signs(key: PublicKeyTypes, signature: bytes, signed: bytes) -> bool:
    with suppress(InvalidSignature):
        if isinstance(key, ec.EllipticCurvePublicKey):
            try:
                key.verify(signature, signed, ec.ECDSA(CURVE_HASHES[key.key_size]))
            except InvalidSignature:  # cosign 2 hashes with SHA-256 on every curve
                key.verify(signature, signed, ec.ECDSA(hashes.SHA256()))
            return True
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
            return True
    return False


def _shown(identity: Identity) -> str:
    caller = "" if identity.ran_at_home else f", repository {identity.repository}"
    return f"{identity.name} (issuer {identity.issuer}{caller})"
