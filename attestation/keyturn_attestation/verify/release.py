"""Release manifests, which list a release's images under its maker's Sigstore signature."""

from keyturn_attestation.claims import Manifest, Signers
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.verify.bundles import read_json, verify_signature
from keyturn_attestation.verify.checklist import Checklist

CHECK = "release manifest"


def verify(signed: SignedManifest | None, signers: Signers) -> tuple[Checklist, Manifest | None]:
    checks = Checklist()
    verified = checks.attempt(CHECK, _verify_manifest, signed, signers)
    if verified is None:
        return checks, None
    manifest, signer = verified
    checks.check(CHECK, lambda: f"release {manifest.release}, {signer}")
    return checks, manifest


def parse_unverified(manifest: bytes) -> Manifest:
    return read_json("the release manifest", manifest, Manifest)


def _verify_manifest(signed: SignedManifest | None, signers: Signers) -> tuple[Manifest, str]:
    if signed is None:
        raise InvalidEvidence("expected a signed release manifest, found none")
    manifest = parse_unverified(signed.manifest)
    # With the version in the name, the build of one tag cannot pass itself off as a later release.
    identities = [
        who.model_copy(update={"name": who.name.replace("{version}", manifest.release)})
        for who in signers.identities
    ]
    signers = signers.model_copy(update={"identities": identities})
    return manifest, verify_signature(signed.manifest, signed.bundle, signers)
