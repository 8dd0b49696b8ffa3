"""A build's release manifest, signed with a key or through Sigstore."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import ValidationError

from keyturn.errors import InputError, KeyturnError, problems
from keyturn.files import bundle_beside, read_text, write_chunks
from keyturn.image import measure
from keyturn.image.build import Build
from keyturn.image.shape import Shape
from keyturn_attestation import signing
from keyturn_attestation.claims import Identity, Image, Manifest, Signers
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import SignedManifest

MANIFEST = "release.json"


def manifest(
    build: Build, shapes: list[Shape], hosts: Iterable[measure.HostTables], simulated: bool
) -> Manifest:
    """One image for Azure, one for each shape on SEV-SNP, and one for each TDX host."""
    description = build.description()
    if description.profile == "simulated" and not simulated:
        raise InputError(
            f"{build.folder} is a simulated build, which every policy that follows its signer "
            "would approve; to release it all the same, give --simulated and a test key"
        )
    if description.profile != "simulated" and simulated:
        raise InputError(f"{build.folder} is no simulated build; leave out --simulated")
    machines: list[tuple[Shape, measure.HostTables | None]] = [(shape, None) for shape in shapes]
    machines += [(replace(shapes[0], memory_gib=host.memory_gib()), host) for host in hosts]
    images: list[Image] = []
    for shape, host in machines:
        images += [new for new in measure.images(build, shape, host).values() if new not in images]
    return Manifest(format="keyturn-release", version=1, release=description.release, images=images)


def read_key(path: Path, passphrase: Callable[[], str]) -> signing.SigningKey:
    """Asks for the passphrase only if the key has one."""
    pem = read_text(path).encode()
    if b"SIGSTORE PRIVATE KEY" in pem or b"COSIGN PRIVATE KEY" in pem:
        raise InputError(f"{path} is in cosign's own format; give a key that OpenSSL can read")
    locked = b"BEGIN ENCRYPTED" in pem or b",ENCRYPTED" in pem
    try:
        key = load_pem_private_key(pem, os.fsencode(passphrase()) if locked else None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        fault = "does not open with this passphrase" if locked else "is not a PEM private key"
        raise InputError(f"{path} {fault}") from None
    try:
        Signers(keys=[signing.public_pem(key)])  # only kinds that a policy can name
    except ValidationError as error:
        raise InputError(f"{path} {problems(error)[0][1]}") from None
    return cast(signing.SigningKey, key)


def sign_keyless(manifest: Manifest) -> tuple[SignedManifest, Identity]:
    """With a CI job's credential, or else after a login in the browser."""
    from sigstore import models, oidc, sign  # sigstore is slow to import

    from keyturn_attestation.verify import keyless

    text = signing.manifest_file(manifest)
    try:
        trust = models.ClientTrustConfig.production()
        if credential := oidc.detect_credential():
            token = oidc.IdentityToken(credential)
        else:
            token = oidc.Issuer(trust.signing_config.get_oidc_url()).identity_token()
        with sign.SigningContext.from_trust_config(trust).signer(token) as signer:
            bundle = signer.sign_artifact(text).to_json().encode()
    except Exception as error:  # sigstore's errors have no common base, and some have no text
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise KeyturnError(f"Sigstore did not sign ({cause}); --key signs offline") from None
    try:
        identity = keyless.signer(text, bundle, keyless.ROOT)
    except InvalidEvidence as error:
        raise KeyturnError(f"tenants would refuse what Sigstore signed: {error}") from None
    return SignedManifest(manifest=text, bundle=bundle), identity


def write(build: Build, signed: SignedManifest) -> Path:
    path = build.folder / MANIFEST
    write_chunks(bundle_beside(path), [signed.bundle], replace=True, secret=False)
    write_chunks(path, [signed.manifest], replace=True, secret=False)
    return path
