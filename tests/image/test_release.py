import json
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from sigstore import models, oidc, sign

from keyturn.cli import measure as commands
from keyturn.files import read_signed_manifest
from keyturn.image.measure import images, pcrs
from keyturn.image.shape import Shape
from keyturn_attestation.claims import Signers
from keyturn_attestation.signing import public_pem
from keyturn_attestation.verify import keyless, release
from tests.support import builds
from tests.support.sigstore import Sigstore, p256

MANIFEST = Path("build/release.json")
RELEASE = "image", "release", "build"
PINS = "--model", f"sha256:{'a' * 64}+names:{'a' * 32}", "--operator", f"ed25519:{'a' * 64}"
NAME, ISSUER = "https://forge.test/keyturn/release", "https://issuer.test"


@pytest.fixture
def build(tmp_path):
    return builds.make_build(tmp_path / "build")


@pytest.fixture(autouse=True)
def sigstore(tmp_path, monkeypatch):
    """In place of each part of sigstore-python that would use the network."""
    service, root = Sigstore(), tmp_path / "root.json"
    root.write_text(service.trusted_root())
    monkeypatch.setattr(keyless, "ROOT", root)
    signer, parts = create_autospec(sign.Signer, instance=True), SimpleNamespace(root=root)
    for module, names in {
        models: ["ClientTrustConfig"],
        oidc: ["detect_credential", "IdentityToken", "Issuer"],
        sign: ["SigningContext"],
    }.items():
        for name in names:
            setattr(parts, name, create_autospec(getattr(module, name)))
            monkeypatch.setattr(module, name, getattr(parts, name))
    parts.signer = parts.SigningContext.from_trust_config.return_value.signer
    parts.signer.return_value.__enter__.return_value = signer
    signer.sign_artifact.side_effect = lambda text: models.Bundle.from_json(
        service.sign(text, NAME, ISSUER)
    )
    return parts


def save(key, passphrase=None, layout=formats.PrivateFormat.PKCS8):
    lock = formats.BestAvailableEncryption(passphrase) if passphrase else formats.NoEncryption()
    Path("maker.key").write_bytes(key.private_bytes(formats.Encoding.PEM, layout, lock))
    Path("maker.pub").write_text(public_pem(key))


def verified():
    signers = Signers(keys=[Path("maker.pub").read_text()])
    return release.verify(read_signed_manifest(MANIFEST), signers)[1]


def pinned():
    return tomllib.loads(Path("policy.toml").read_text())["images"]


@pytest.mark.parametrize(
    "make_key",
    [
        p256,
        lambda: ec.generate_private_key(ec.SECP521R1()),
        lambda: rsa.generate_private_key(65537, 2048),
    ],
)
def test_a_key_signs_offline_what_the_verifier_accepts(run, build, sigstore, make_key):
    save(make_key())
    output = run(*RELEASE, "--key", "maker.key")
    assert (verified().release, verified().images) == ("1.2.0", [*images(build, Shape()).values()])
    assert "for azure, snp." in output.out and "--tdx-tables" in output.err
    assert not sigstore.ClientTrustConfig.mock_calls and not sigstore.detect_credential.called


def test_policies_take_the_release_and_refuse_a_changed_one(run, build):
    save(p256())
    run(*RELEASE, "--key", "maker.key")
    run("policy", "init", MANIFEST, *PINS, "--platform", "azure", "--key", "maker.pub")
    first = pcrs(build)
    assert pinned() == [first]

    build.uki.write_bytes(builds.executable(builds.SECTIONS | {".initrd": b"the next"}))
    run(*RELEASE, "--key", "maker.key")
    adding = "policy", "add", "policy.toml", "--manifest", MANIFEST, "--key", "maker.pub"
    genuine = MANIFEST.read_text()
    MANIFEST.write_text(genuine.replace(pcrs(build)["pcr4"], "f" * 64))
    assert "the file has changed" in run(*adding, status=1).err
    assert verified() is None and pinned() == [first]
    MANIFEST.write_text(genuine)
    run(*adding)
    assert pinned() == [first, pcrs(build)]


def test_a_release_lists_each_shape_and_host_once(run, build, tmp_path):
    save(p256())
    hosts = {size: builds.make_tables(tmp_path / str(size), size) for size in (64, 128)}
    options = "--cpus 8 --cpus 16 --cpus 8 --cpu-type EPYC-Milan --cpu-type EPYC-Turin "
    options += "--tdx-tables 64 --tdx-tables 128 --key maker.key --json"
    output = run(*RELEASE, *options.split())
    shapes = [Shape(cpus, name) for cpus in (8, 16) for name in ("EPYC-Milan", "EPYC-Turin")]
    wanted = [pcrs(build), *(images(build, shape)["snp"] for shape in shapes)]
    wanted += [images(build, Shape(memory_gib=size), host)["tdx"] for size, host in hosts.items()]
    assert verified().images == json.loads(output.out)["images"] == wanted and not output.err


def test_a_simulated_build_is_released_only_by_name(run, tmp_path):
    save(p256())
    build = builds.make_build(tmp_path / "build", "simulated")
    for signing in (["--key", "maker.key"], []):
        assert "give --simulated" in run(*RELEASE, *signing, status=2).err
    assert not MANIFEST.exists()
    run(*RELEASE, "--key", "maker.key", "--simulated")
    assert verified().images == [pcrs(build)]


@pytest.mark.parametrize(
    "layout", [formats.PrivateFormat.PKCS8, formats.PrivateFormat.TraditionalOpenSSL]
)
def test_a_passphrase_comes_from_the_environment_or_a_prompt(run, build, monkeypatch, layout):
    save(p256(), "sésame".encode(), layout)
    signing = *RELEASE, "--key", "maker.key"
    monkeypatch.delenv(commands.PASSPHRASE, raising=False)
    assert commands.PASSPHRASE in run(*signing, status=2).err
    monkeypatch.setenv(commands.PASSPHRASE, "barley")
    refused = run(*signing, status=2).err
    assert "does not open" in refused and "barley" not in refused and not MANIFEST.exists()
    monkeypatch.setenv(commands.PASSPHRASE, "sésame")
    run(*signing)
    MANIFEST.unlink()
    monkeypatch.delenv(commands.PASSPHRASE)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda *_, hide_input, **__: hide_input and "sésame")
    run(*signing)
    assert verified()


def test_an_unusable_key_is_named_and_the_last_release_stays(run, build):
    save(p256())
    Path("windows.key").write_text(Path("maker.key").read_text(), "utf-8-sig", newline="\r\n")
    run(*RELEASE, "--key", "windows.key")
    before = read_signed_manifest(MANIFEST)
    save(ed25519.Ed25519PrivateKey.generate())
    Path("cosign.key").write_text("-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY-----\n")
    causes = {
        "maker.key": "should be ECDSA",
        "maker.pub": "not a PEM private key",
        "cosign.key": "cosign's own format",
        "none.key": "cannot read",
    }
    for file, cause in causes.items():
        assert cause in run(*RELEASE, "--key", file, status=2).err
    assert read_signed_manifest(MANIFEST) == before


@pytest.mark.parametrize("credential", ["a CI job's", None])
def test_keyless_signing_gives_what_a_policy_accepts(run, build, sigstore, credential):
    sigstore.detect_credential.return_value = credential
    assert json.loads(run(*RELEASE, "--json").out)["signer"] == {"name": NAME, "issuer": ISSUER}
    login = sigstore.Issuer.return_value.identity_token
    sigstore.signer.assert_called_once_with(
        (sigstore.IdentityToken if credential else login).return_value
    )
    init = "policy", "init", MANIFEST, *PINS, "--platform", "snp", "--issuer", ISSUER
    assert "another signer" in run(*init, "--identity", "someone else", status=1).err
    run(*init, "--identity", NAME)
    assert pinned() == [images(build, Shape())["snp"]]


def test_nothing_is_written_that_sigstore_failed_at_or_tenants_would_refuse(run, build, sigstore):
    sigstore.root.write_text(Sigstore().trusted_root())
    assert "tenants would refuse" in run(*RELEASE, status=1).err
    sigstore.signer.side_effect = oidc.ExpiredIdentity
    assert "did not sign (ExpiredIdentity)" in run(*RELEASE, status=1).err
    assert not list(build.folder.glob("release*"))
