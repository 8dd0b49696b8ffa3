import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keyturn import cli
from keyturn.client import policy_files
from keyturn.client.verification import verify_live
from keyturn.files import read_toml
from keyturn_attestation.claims import REGISTERS, Manifest
from keyturn_attestation.model_digest import model_digest
from keyturn_attestation.simulate import pki, release
from keyturn_attestation.verify import keyless
from keyturn_policies.release import ReleasePolicy
from tests.support.sigstore import Sigstore

KEY, OTHER_KEY = pki.dump_key(pki.p384()), pki.dump_key(pki.p384())
POLICY = Path("policy.toml")


def model(digit):
    return f"sha256:{digit * 64}+names:{digit * 32}"


def operator(digit):
    return f"ed25519:{digit * 64}"


def image(digit, platform="snp"):
    names, _, digits = REGISTERS[platform]
    return dict.fromkeys(names, digit * digits)


PINS = ["--model", model("a"), "--operator", operator("a")]
HEAD = f'models = ["{model("a")}"] # ours\noperators = [\n\t"{operator("a")}" # theirs\n]\n'
TDX = "\n".join(f'{name} = "{value}"' for name, value in image("1", "tdx").items())
RULES = "[tdx]\nminimum_evaluation = 1\n"


def publish(version, *images, key=KEY):
    manifest = Manifest(format="keyturn-release", version=1, release=version, images=[*images])
    signed, path = release.sign(manifest, key), Path(f"{version}.json")
    path.write_bytes(signed.manifest)
    Path(f"{path}.sigstore.json").write_bytes(signed.bundle)
    return path


def load(path=POLICY):
    return read_toml(path, ReleasePolicy)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Whatever fails must leave the policy as it was."""
    monkeypatch.chdir(tmp_path)
    Path("maker.pub").write_text(release.public_pem(KEY))
    Path("other.pub").write_text(release.public_pem(OTHER_KEY))
    publish("1.0", image("1"))

    def keyturn_policy(*arguments, status=0):
        before = POLICY.exists() and POLICY.read_bytes()
        monkeypatch.setattr(sys, "argv", ["keyturn", "policy", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert ended.value.code == status, output
        assert not status or before == (POLICY.exists() and POLICY.read_bytes())
        return output

    return keyturn_policy


@pytest.mark.parametrize("platform", REGISTERS)
def test_init_pins_one_platforms_images_and_keeps_the_comments(run, platform):
    manifest = publish("2.0", *(image(digit, name) for name in REGISTERS for digit in "121"))
    assert "--platform" in run("init", manifest, *PINS, status=2).err
    output = run("init", manifest, *PINS, "--model", model("B"), "--platform", platform.upper())
    policy, text = load(), POLICY.read_text()
    assert policy.images == [image("1", platform), image("2", platform)] and not policy.releases
    assert (policy.models, policy.operators) == ([model("a"), model("b")], [operator("a")])
    assert policy.platforms == [platform] and "# settings" in text and "placeholder" not in text
    assert "taken on trust" in output.err
    assert ("accept_host_acpi" in output.out) == (platform == "snp")
    assert "exists already" in run("init", "1.0.json", *PINS, status=2).err


def test_init_verifies_first_and_can_follow_a_key(run):
    assert "another signer" in run("init", "1.0.json", *PINS, "--key", "other.pub", status=1).err
    output = run("init", "1.0.json", *PINS, "--key", "maker.pub", "--follow", "--json")
    assert "signed by key" in json.loads(output.out)["verified"] and not output.err
    policy = load()
    assert not policy.images and policy.releases.minimum_version == "1.0"
    assert (policy.releases.keys, policy.releases.identities) == ([release.public_pem(KEY)], [])
    assert POLICY.stat().st_mode == Path("maker.pub").stat().st_mode


def test_init_follows_an_identity_whose_text_stays_text(run, monkeypatch, tmp_path):
    service, issuer = Sigstore(), 'https://issuer.test/"\\\n[simulated]\n#'
    Path("root.json").write_text(service.trusted_root())
    monkeypatch.setattr(keyless, "ROOT", tmp_path / "root.json")
    signature = service.sign(Path("1.0.json").read_bytes(), "https://forge.test/v1.0", issuer)
    Path("keyless.json").write_bytes(signature)
    options = ["1.0.json", *PINS, "--bundle", "keyless.json", "--follow", "--issuer", issuer]
    run("init", *options, "--identity", "https://forge.test/v{version}")
    (signer,) = load().releases.identities
    assert (signer.name, signer.issuer) == ("https://forge.test/v{version}", issuer)
    fixed = run("init", *options, "--identity", "https://forge.test/v1.0", status=2)
    assert "write {version}" in fixed.err


def test_init_hashes_a_folder_and_copies_simulated_roots(run):
    (folder := Path("model")).mkdir()
    assert "is empty" in run("init", "1.0.json", *PINS, "--model", folder, status=2).err
    (folder / "config.json").write_text("{}")
    simulated = Path(__file__).parents[1] / "formats" / "v1" / "policy.toml"
    run("init", "1.0.json", "--model", folder, "--simulated", simulated)
    policy, original = load(), load(simulated)
    assert (policy.simulated, policy.operators) == (original.simulated, original.operators)
    assert policy.models == [model_digest(folder)]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (PINS[:2], 2, "--model and --operator"),
        ([*PINS, "--model", "nowhere"], 2, "or a folder"),
        ([*PINS, "--model", ""], 2, "--model: should be"),
        ([*PINS, "--operator", "abc"], 2, "--operator: should be"),
        ([*PINS, "--follow"], 2, "--follow needs a signer"),
        ([*PINS, "--bundle", "1.0.json.sigstore.json"], 2, "--bundle needs a signer"),
        ([*PINS, "--identity", "\udcff", "--issuer", "x"], 2, "--issuer"),
        ([*PINS, "--identity", "me"], 2, "--issuer"),
        ([*PINS, "--identity", "", "--issuer", ""], 2, "--issuer"),
        ([*PINS, "--key", "1.0.json"], 2, "PEM public key"),
        ([*PINS, "--key", "maker.pub", "--bundle", "missing"], 2, "cannot read missing"),
        ([*PINS, "--platform", "tdx"], 1, "found only snp"),
    ],
)
def test_init_names_what_is_wrong_and_writes_nothing(run, options, status, cause):
    assert cause in run("init", "1.0.json", *options, status=status).err


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "images",
    [
        f'images = ["{"1" * 96}"] # old\n{RULES}',
        f"images = [\n  # old\n  {{ measurement = '{'1' * 96}' }},\n]\n{RULES}",
        f'{RULES}[[ "images" ]]\n{TDX}',
        f"[[images]]\n{TDX}\n\n# Intel\n{RULES}\n[[images]]\n{TDX}\n\n# NVIDIA\n[gpu]\n# end\n",
    ],
    ids=["inline", "multi-line", "tables", "scattered"],
)
def test_add_only_adds_however_the_file_is_spelled(run, images, newline):
    before = f"\ufeff# Ours\n{HEAD}{images}"
    POLICY.write_text(before, "utf-8", newline=newline)
    old, manifest = load(), publish("2.0", image("2"), image("2", "tdx"))
    options = ["--manifest", manifest, "--model", model("b"), "--operator", operator("B"), "--json"]
    assert json.loads(run("add", POLICY, *options).out)["changed"]
    assert load() == old.model_copy(
        update={
            "images": [*old.images, image("2", "tdx")],
            "models": [model("a"), model("b")],
            "operators": [operator("a"), operator("b")],
        }
    )
    after = POLICY.read_bytes().decode()
    assert after.count("\r") == after.count("\n") * (newline == "\r\n")
    letters = iter(after)
    assert all(letter in letters for letter in before)
    assert ("# NVIDIA" in before) == (f"# NVIDIA{newline}[gpu]" in after)
    inode = POLICY.stat().st_ino
    assert not json.loads(run("add", POLICY, *options).out)["changed"]
    assert POLICY.stat().st_ino == inode


def test_add_keeps_links_mode_and_owner_and_never_shows_half_a_file(run):
    run("init", "1.0.json", *PINS, "--output", "etc/real.toml")
    POLICY.symlink_to("etc/real.toml")
    POLICY.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(POLICY, 1234, 5678)
    before, text = POLICY.stat(), POLICY.read_text()
    with POLICY.open() as reader:
        run("add", POLICY, "--image", "A" * 96)
        assert reader.read() == text
    assert POLICY.is_symlink() and load().images == [image("1"), image("a")]
    for field in ("st_mode", "st_uid", "st_gid"):
        assert getattr(POLICY.stat(), field) == getattr(before, field)


def test_simultaneous_additions_all_land(run):
    run("init", "1.0.json", *PINS)
    models = [model(digit) for digit in "123456"]
    with ThreadPoolExecutor(len(models)) as pool:
        pins = [policy_files.read_pins([pin]) for pin in models]
        list(pool.map(lambda each: policy_files.add(POLICY, None, each), pins))
    assert sorted(load().models) == [*models, model("a")]


def test_add_holds_a_manifest_to_the_policys_signers_and_minimum(run):
    run("init", "1.0.json", *PINS, "--key", "maker.pub", "--follow")
    forged, old = publish("3.0", image("3"), key=OTHER_KEY), publish("0.9", image("9"))
    for options in ([forged], [forged, "--key", "other.pub"], ["1.0.json", "--key", "other.pub"]):
        assert "another signer" in run("add", POLICY, "--manifest", *options, status=1).err
    assert "1.0 or later, found 0.9" in run("add", POLICY, "--manifest", old, status=1).err
    assert not run("add", POLICY, "--manifest", publish("2.0", image("2"))).err
    assert load().images == [image("2")]
    assert "delete" in run("add", POLICY, "--minimum-version", "3").out


@pytest.mark.parametrize(
    "spelling",
    [
        "[releases]\nminimum_version = '1.9' # ours\nidentities = [{name = 'a', issuer = 'b'}]",
        "[[releases.identities]]\nname = 'a'\nissuer = 'b'\n[releases]\nminimum_version = '1.9'",
        "releases = {minimum_version = '1.9', identities = [{name = 'a', issuer = 'b'}]}",
        "releases.minimum_version = '1.9'\nreleases.identities = [{name = 'a', issuer = 'b'}]",
    ],
)
def test_the_minimum_version_only_rises(run, spelling):
    POLICY.write_text(f"{HEAD}{spelling}\n")
    assert "no change" in run("add", POLICY, "--minimum-version", "1.9.0").out
    run("add", POLICY, "--minimum-version", "v1.10")
    assert POLICY.read_text() == HEAD + spelling.replace("1.9", "1.10") + "\n"
    assert "never lowered" in run("add", POLICY, "--minimum-version", "1.9", status=1).err
    run("add", POLICY, "--image", "1" * 96)
    assert load().images == [image("1")]


def test_add_refuses_what_would_narrow_or_do_nothing(run):
    POLICY.write_text(text := f"{HEAD}{RULES}[[images]]\n{TDX}\n")
    present, coming = (f"sha256:{digit * 64}" for digit in "12")
    for options, status, cause in [
        (["--settings", coming], 1, "would refuse the running appliance"),
        (["--minimum-version", "2"], 1, "[releases]"),
        (["--image", "2" * 96], 1, "use --manifest"),
        (["--manifest", "1.0.json"], 1, "found only snp"),
        (["--image", "22"], 2, "96 hex digits"),
        (["--key", "maker.pub"], 2, "are for --manifest"),
        ([], 2, "give --manifest"),
    ]:
        assert cause in run("add", POLICY, *options, status=status).err
    assert "cannot read" in run("add", "missing.toml", *PINS, status=2).err
    POLICY.write_text(f'settings = ["{present}"]\n{text}')
    run("add", POLICY, "--settings", coming)
    assert load().settings == [present, coming]


def test_a_followed_release_is_accepted_until_the_minimum_passes_it(run, appliance):
    manifest = appliance.home.path / "simulated-release.json"
    signer = ["--key", manifest.with_suffix(".pub"), "--follow"]
    run("init", manifest, *signer, "--simulated", appliance.policy)
    assert verify_live(appliance.url, load()).accepted
    run("add", POLICY, "--minimum-version", "999")
    (reason,) = verify_live(appliance.url, load()).reasons
    assert reason.startswith("release version: expected 999 or later, found")
