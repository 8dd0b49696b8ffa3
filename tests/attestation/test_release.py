import base64
import json
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from keyturn_attestation.claims import Identity, Manifest, Signers
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.simulate import pki
from keyturn_attestation.simulate import release as maker
from keyturn_attestation.verify import bundles, keyless, release
from tests.support import sigstore

MANIFEST = Manifest(format="keyturn-release", version=1, release="1.9.0", images=["ab" * 48])
TEXT = MANIFEST.model_dump_json().encode()
KEY, OTHER_KEY = pki.dump_key(pki.p384()), pki.dump_key(pki.p384())
BY_KEY = Signers(keys=[maker.public_pem(KEY)])
WORKFLOW, ISSUER = "https://forge.test/release.yml@refs/tags/v", "https://issuer.test"
BY_NAME = Signers(identities=[Identity(name=WORKFLOW + "{version}", issuer=ISSUER)])
PUBLISHER = Identity(
    name="https://github.com/StogasAI/gateway/.github/workflows/"
    "gateway-igvm-release.yml@refs/tags/v0.0.1",
    issuer="https://token.actions.githubusercontent.com",
)
both_forms = pytest.mark.parametrize("dsse", [False, True], ids=["plain", "dsse"])


@pytest.fixture
def service(tmp_path, monkeypatch):
    made = sigstore.Sigstore()
    (root := tmp_path / "root.json").write_text(made.trusted_root())
    monkeypatch.setattr(keyless, "ROOT", root)
    return made


@pytest.fixture
def published(vectors):
    names = ("artifact.json", "bundle.sigstore.json")
    return [(vectors / "sigstore" / name).read_bytes() for name in names]


def refusal(bundle, signers, manifest=TEXT):
    (check,), found = release.verify(SignedManifest(manifest=manifest, bundle=bundle), signers)
    assert check.name == "release manifest" and check.passed is (found is not None)
    assert found in (None, MANIFEST)
    return None if found else check.detail


def key_bundle(sign, dsse, **options):
    return sigstore.bundle({"publicKey": {}}, sigstore.content(TEXT, sign, dsse, **options))


def pem(key):
    return sigstore.public(key, formats.Encoding.PEM).decode()


def damaged(data):
    for at in range(len(data)):
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        yield data[:at]
    yield from (data + extra for extra in (b"\0", b"\n", b" "))


def damaged_bundles(bundle):
    """With each change to the signature, and to the payload if there is one."""
    parts = json.loads(bundle)
    if envelope := parts.get("dsseEnvelope"):
        fields = [envelope["payload"], envelope["signatures"][0]["sig"]]
    else:
        fields = [parts["messageSignature"]["signature"]]
    for field in fields:
        for changed in damaged(base64.b64decode(field)):
            yield bundle.replace(field.encode(), base64.b64encode(changed))


def test_a_key_signs_a_release_and_another_key_does_not():
    signed, other = maker.sign(MANIFEST, KEY), maker.sign(MANIFEST, OTHER_KEY)
    ours, theirs = (
        json.loads(each.bundle)["verificationMaterial"]["publicKey"]["hint"]
        for each in (signed, other)
    )
    (check,), manifest = release.verify(signed, BY_KEY)
    assert manifest == MANIFEST and check.detail == f"release 1.9.0, signed by key {ours}"
    assert f"expected key {ours}, found key {theirs}" in refusal(
        other.bundle, BY_KEY, other.manifest
    )
    posing = other.bundle.replace(theirs.encode(), ours.encode())
    assert "does not match" in refusal(posing, BY_KEY, other.manifest)
    assert "expected none" in refusal(signed.bundle, Signers(), signed.manifest)
    rotating = Signers(keys=[*BY_KEY.keys, maker.public_pem(OTHER_KEY)])
    assert not refusal(other.bundle, rotating, other.manifest)


def test_no_manifest_is_a_failure():
    (check,), manifest = release.verify(None, BY_KEY)
    assert (check.passed, manifest) == (False, None)


@both_forms
def test_each_kind_of_key_that_cosign_signs_with(dsse):
    schemes = [
        (sigstore.p256(), [sigstore.ECDSA]),
        (pki.p384(), [sigstore.ECDSA]),
        (pki.p384(), [ec.ECDSA(hashes.SHA384())]),
        (ec.generate_private_key(ec.SECP521R1()), [ec.ECDSA(hashes.SHA512())]),
        (rsa.generate_private_key(65537, 2048), [padding.PKCS1v15(), hashes.SHA256()]),
    ]
    keys = [pem(key) for key, _ in schemes]
    for key, how in schemes:
        bundle = key_bundle(lambda data, key=key, how=how: key.sign(data, *how), dsse)
        assert not refusal(bundle, Signers(keys=keys))
        assert refusal(bundle, Signers(keys=[other for other in keys if other != pem(key)]))


def test_an_unusable_key_is_refused_when_the_policy_loads():
    layout = (formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    for text, cause in [
        ("cosign.pub", "PEM public key"),
        (pki.load_key(KEY).private_bytes(*layout).decode(), "PEM public key"),
        (pem(rsa.generate_private_key(65537, 1024)), "RSA-2048"),
        (pem(ed25519.Ed25519PrivateKey.generate()), "P-256"),
    ]:
        with pytest.raises(ValidationError, match=cause):
            Signers(keys=[text])
    assert Signers(keys=[BY_KEY.keys[0].replace("\n", "\r\n")]) == BY_KEY


@both_forms
def test_a_keyless_signer_must_match_in_name_version_and_issuer(service, dsse):
    name = WORKFLOW + "1.9.0"
    assert not refusal(service.sign(TEXT, name, ISSUER, dsse), BY_NAME)
    for other, issuer in [(WORKFLOW + "1.8.0", ISSUER), (name + "1", ISSUER), (name, ISSUER + "/")]:
        detail = refusal(service.sign(TEXT, other, issuer, dsse), BY_NAME)
        assert f"expected {name} (issuer {ISSUER}), found {other} (issuer {issuer})" in detail
    assert "expected key" in refusal(service.sign(TEXT, name, ISSUER, dsse), BY_KEY)


def test_a_reusable_workflow_signs_only_for_the_repository_that_is_named(service):
    home, caller = "https://forge.test/maker/builder", "https://forge.test/maker/build"
    name = f"{home}/.github/workflows/sign.yml@refs/heads/main"

    def refused(ran_in, named=None):
        signers = Signers(identities=[Identity(name=name, issuer=ISSUER, repository=named)])
        return refusal(service.sign(TEXT, name, ISSUER, repository=ran_in), signers)

    assert not refused(home) and not refused(home, home) and not refused(caller, caller)
    assert f"found {name} (issuer {ISSUER}, repository {caller})" in refused(caller)
    assert refused(home, caller) and refused(None, caller)


def test_a_keyless_signature_needs_the_authority_both_logs_and_a_live_certificate(service):
    def signed(**options):
        return refusal(service.sign(TEXT, WORKFLOW + "1.9.0", ISSUER, **options), BY_NAME)

    assert not signed(delay=599) and "not valid at" in signed(delay=601)
    for part, cause in [("rekor", "log entry"), ("certificate_log", "SCT"), ("ca", "chain")]:
        setattr(service, part, sigstore.p256())
        assert cause in signed()


@both_forms
@pytest.mark.parametrize("signer", ["key", "keyless"])
def test_no_damage_to_manifest_signature_or_payload_is_accepted(service, signer, dsse):
    if signer == "key":
        key = sigstore.p256()
        bundle = key_bundle(lambda data: key.sign(data, sigstore.ECDSA), dsse)
        signers = Signers(keys=[pem(key)])
    else:
        bundle, signers = service.sign(TEXT, WORKFLOW + "1.9.0", ISSUER, dsse), BY_NAME
    assert not refusal(bundle, signers)
    assert all(refusal(bundle, signers, text) for text in damaged(TEXT))
    assert all(refusal(changed, signers) for changed in damaged_bundles(bundle))
    assert all(refusal(bundle[:size], signers) for size in range(len(bundle)))
    assert refusal(bundle + b"\0", signers)


def test_a_bundle_of_another_shape_is_refused_with_its_cause():
    key = sigstore.p256()
    signers, sign = Signers(keys=[pem(key)]), lambda data: key.sign(data, sigstore.ECDSA)
    good = key_bundle(sign, dsse=True)
    twice = json.loads(good) | json.loads(key_bundle(sign, dsse=False))
    assert not refusal(good, signers) and not refusal(b"\xef\xbb\xbf" + good, signers)
    for bundle, cause in [
        (key_bundle(sign, dsse=True, payload_type="text/plain"), "found text/plain"),
        (json.dumps(twice).encode(), "should hold one"),
        (good.replace(b"v0.3", b"v9.9"), "mediaType"),
        (b'{"base64Signature": "AA=="}', "--new-bundle-format"),
        (good + b" " * (256 << 10), "larger than 256 KiB"),
        (b"[" * 100_000, "malformed"),
    ]:
        assert cause in refusal(bundle, signers)


def test_a_published_bundle_holds_for_its_signer_and_subject_alone(published):
    artifact, bundle = published
    signers = Signers(identities=[PUBLISHER])
    assert PUBLISHER.name in bundles.verify_signature(artifact, bundle, signers)
    with pytest.raises(InvalidEvidence, match=f"expected {WORKFLOW}.*, found {PUBLISHER.name}"):
        bundles.verify_signature(artifact, bundle, BY_NAME)
    for changed in damaged(artifact):
        with pytest.raises(InvalidEvidence, match="another file"):
            bundles.verify_signature(changed, bundle, signers)
    for changed in list(damaged_bundles(bundle))[::23]:
        with pytest.raises(InvalidEvidence):
            bundles.verify_signature(artifact, changed, signers)


def test_sigstore_loads_only_when_needed_and_uses_no_network_or_home(published, tmp_path):
    signed = maker.sign(MANIFEST, KEY)
    script = f"""
import sys
from keyturn_attestation.claims import Identity, Signers
from keyturn_attestation.verify.bundles import verify_signature
def offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise SystemExit(event)
sys.addaudithook(offline)
signers = Signers(identities=[{PUBLISHER!r}], keys={BY_KEY.keys})
for case in {[(signed.manifest, signed.bundle), published]}:
    verify_signature(*case, signers)
    print("sigstore" in sys.modules)
"""
    options = {"env": {"HOME": str(tmp_path)}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-"], input=script, **options)
    assert done.stdout.split() == ["False", "True"], done.stderr
    assert not list(tmp_path.iterdir())


KEYLESS = sigstore.Sigstore().sign(TEXT, WORKFLOW + "1.9.0", ISSUER, dsse=True)


@given(st.integers(0, len(KEYLESS)), st.integers(0, 8), st.binary(max_size=8) | st.just(b"null"))
def test_a_mangled_bundle_from_an_unknown_authority_is_only_ever_refused(at, cut, inserted):
    assert refusal(KEYLESS[:at] + inserted + KEYLESS[at + cut :], BY_NAME)
