"""`keyturn image pack` and `boot`, over stand-ins for the programs that they run."""

import json
import os
import shlex
import sys
import tarfile
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from keyturn.attester.witness import Witness
from keyturn.errors import InputError
from keyturn.files import read_toml
from keyturn.image import settings_disk
from keyturn.image.disks import Disks
from keyturn.image.measure import direct, pcrs
from keyturn.runtime import Runtime
from keyturn_attestation.model_digest import model_digest
from keyturn_policies.release import ReleasePolicy
from tests.support import builds
from tests.support.appliance import Home, eventually, simulator, stop
from tests.support.models import placeholder_model

STORED = Path(__file__).parents[1] / "formats/v5/settings.raw"
PROGRAMS = {
    "mkfs.erofs": 'for last; do :; done; cat >"$last"',  # so a volume is a tar file
    "mkfs.ext4": 'truncate --size="$6" "$5"',
    "veritysetup": """hash=$(sha256sum <"$2" | cut -c-64); echo Root hash: $hash
        [ $1 = format ] || [ $hash = $4 ]""",
    "swtpm": 'touch "${7#*path=}"; exec sleep 60',
}
QEMU = """
import re, socket, sys
with socket.socket(socket.AF_UNIX) as port:
    port.bind(re.search(r"unix:(.*stop.sock)", "\\n".join(sys.argv))[1])
    port.listen()
    print("listening", flush=True)
    print("heard", port.accept()[0].recv(1))
"""


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    def add(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    for name, text in PROGRAMS.items():
        add(name, text)
    return add


@pytest.fixture
def model(tmp_path, run, home):
    run("operator", "init", "--model", folder := placeholder_model(tmp_path / "m"))
    (home / "simulator.json").write_text(simulator().model_dump_json())
    return folder


@pytest.fixture
def build(tmp_path, model):
    build = builds.make_build(tmp_path / "build/image", "simulated")
    for path in (build.disk, build.python, build.firmware("emulated")):
        path.touch()
    return build


@pytest.fixture
def h100(tmp_path, model, configure):
    configure("engine", device="cuda", dtype="bfloat16")
    build = builds.make_build(tmp_path / "real, with a comma")
    build.disk.touch()
    build.python.touch()
    return build


@pytest.fixture
def disks(home):
    return Disks(home / "disks")


@pytest.fixture
def configure(home):
    def configure(table, **values):
        settings = tomlkit.parse((home / "appliance.toml").read_text())
        settings.setdefault(table, {}).update(values)
        (home / "appliance.toml").write_text(tomlkit.dumps(settings))

    return configure


def laid_out(disk, folder):
    folder.mkdir()
    settings_disk.lay_out(disk, runtime := Runtime(folder))
    return runtime


def test_the_pins_are_what_the_attester_finds_on_the_disks(
    run, build, disks, model, home, tmp_path, configure
):
    (home / "prompts.toml").write_text('[prompts]\nsupport = "Be brief."')
    configure("sharing", catalogue="prompts.toml")
    (model / "linked.json").symlink_to(model / "config.json")  # as in the hub's cache
    typed = home / "appliance.toml"
    typed.write_bytes(b"\xef\xbb\xbf" + typed.read_bytes().replace(b"\n", b"\r\n"))
    pins = json.loads(run("image", "pack", "--json").out)

    runtime = laid_out(disks.settings, tmp_path / "run")
    with tarfile.open(disks.model) as volume:
        assert all(entry.isfile() or entry.isdir() for entry in volume)
        volume.extractall(runtime.model)
    witness = Witness(runtime)
    assert pins["model"] == witness.model == model_digest(model)
    assert (pins["settings"], pins["operator"]) == (
        witness._settings_digest,
        witness.settings.operator,
    )
    assert runtime.catalogue().prompts == {"support": "Be brief."}
    policy = read_toml(Path(pins["policy"]), ReleasePolicy)
    assert (policy.images, policy.models) == ([pcrs(build)], [pins["model"]])
    assert all(path.stat().st_size % 2**20 == 0 for path in disks.folder.glob("*.raw"))


def test_a_tenant_can_write_its_own_policy_for_the_simulated_image(run, build, disks):
    run("image", "pack")
    manifest = {"format": "keyturn-release", "version": 1, "release": "1", "images": [pcrs(build)]}
    Path("release.json").write_text(json.dumps(manifest))
    run("policy", "init", "release.json", "--simulated", disks.policy)
    assert read_toml(Path("policy.toml"), ReleasePolicy).images == [pcrs(build)]


def test_packing_again_keeps_the_state_and_rewrites_the_model_only_if_need_be(
    run, build, disks, model
):
    def rewritten():
        before = disks.model.stat().st_mtime_ns
        run("image", "pack")
        return disks.model.stat().st_mtime_ns != before

    run("image", "pack")
    with disks.state.open("r+b") as state:
        state.write(b"tenants")
    assert not rewritten()
    (model / "model.safetensors").write_bytes(b"better weights")
    assert rewritten()
    disks.model.write_bytes(b"damaged")
    os.utime(disks.model, (0, 0))
    assert rewritten()
    assert "never changes it" in run("image", "pack", "--state-gib", 99, status=2).err
    with disks.state.open("rb") as state:
        assert state.read(7) == b"tenants"


@pytest.mark.parametrize(
    ("table", "values", "cause"),
    [
        ("engine", {"device": "cuda", "dtype": "float16"}, 'needs engine.device = "cpu"'),
        ("engine", {"extra_args": "--trust-remote-code"}, "engine.extra_args: unknown key"),
        ("parking", {"folder": "/etc"}, "parking.folder cannot be set"),
        ("collateral", {"folder": "/etc"}, "collateral.folder cannot be set"),
        ("parking", {"disk_mib": 20_000}, "no room beside parking.disk_mib"),
    ],
)
def test_settings_that_the_image_would_refuse_write_no_disk(
    run, build, disks, configure, table, values, cause
):
    configure(table, **values)
    assert cause in run("image", "pack", "--state-gib", 20, status=2).err
    assert not list(disks.folder.glob("*"))


def test_a_model_that_the_engine_would_refuse_is_not_packed(run, build, model, configure):
    configure("engine", quantization="awq")
    assert "not quantised" in run("image", "pack", status=1).err
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert "no safetensors" in run("image", "pack", status=2).err


def test_a_program_that_fails_or_is_missing_spoils_no_disk(run, build, disks, model, programs):
    run("image", "pack")
    before = disks.model.read_bytes(), disks.settings.read_bytes()
    (model / "model.safetensors").write_bytes(bytes(3 << 20))
    programs("mkfs.erofs", "exit 1")
    assert "could not write" in run("image", "pack", status=1).err
    assert (disks.model.read_bytes(), disks.settings.read_bytes()) == before
    assert not list(disks.folder.glob(".*"))


def test_the_first_settings_disk_opens(tmp_path):
    runtime = laid_out(STORED, tmp_path / "run")
    assert runtime.settings().name == "stored" and runtime.catalogue().prompts == {"a": "b"}
    assert runtime.release_file.exists()
    assert (runtime.folder / "model.verity").read_text().startswith("ab" * 32)


@given(at=st.integers(4096, STORED.stat().st_size), junk=st.binary(min_size=1, max_size=8))
def test_a_damaged_settings_disk_passes_on_no_argument_of_its_own(tmp_path_factory, at, junk):
    content, folder = STORED.read_bytes(), tmp_path_factory.mktemp("damaged")
    (folder / "disk").write_bytes(content[:at] + junk + content[at + len(junk) :])
    try:
        runtime = laid_out(folder / "disk", folder / "run")
    except InputError:
        return
    root_hash, *options = (runtime.folder / "model.verity").read_text().split()
    assert len(bytes.fromhex(root_hash)) == 32 and len(options) == 5


def printed(run, *arguments):
    return shlex.split(run("image", "boot", *arguments, "--print").out.splitlines()[-1])


def test_the_emulated_machine_is_on_loopback_and_writes_only_its_state(run, build, disks):
    assert "run `keyturn image pack`" in run("image", "boot", status=2).err
    run("image", "pack")
    command = printed(run, "--port", 9000)
    assert any("restrict=on,hostfwd=tcp:127.0.0.1:9000-:8443" in word for word in command)
    (writable,) = [word for word in command if "file=/" in word and "readonly=on" not in word]
    assert writable.endswith(str(disks.state))
    assert "only emulated" in run("image", "boot", "--machine", "snp", status=2).err


@pytest.mark.parametrize("machine", ["snp", "tdx"])
def test_a_real_machine_gets_the_gpu_and_the_measured_command_line(run, h100, disks, machine):
    assert "policy" not in json.loads(run("image", "pack", h100.folder, "--json").out)
    assert settings_disk.read(disks.settings).simulator is None
    command = printed(run, h100.folder, "--machine", machine, "--gpu", "0000:41:00.0", "--cpus", 8)
    assert command[command.index("-append") + 1] == direct.command_line(h100, machine)
    assert command[command.index("-smp") + 1] == "8"
    for part in (
        "vfio-pci,host=0000:41:00.0,",
        f"{machine}-guest",
        "real,, with a comma/python.raw",
    ):
        assert any(part in word for word in command), part


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--machine snp or"),
        ("--machine snp", "--gpu takes"),
        ("--machine snp --gpu 41:00.0,x-vga=on", "--gpu takes"),
        ("--machine tdx --gpu 41:00.0 --host ::1", "IPv4"),
    ],
)
def test_a_real_machine_that_is_not_fully_named_is_refused(run, h100, options, cause):
    run("image", "pack", h100.folder)
    assert cause in run("image", "boot", h100.folder, *options.split(), status=2).err


def test_sigterm_asks_the_guest_to_shut_down(run, build, home, programs, tmp_path):
    run("image", "pack")
    programs("qemu-system-x86_64", f'exec {shlex.join([sys.executable, "-c", QEMU])} "$@"')
    booted = Home(home).spawn("image", "boot", build.folder, log=(log := tmp_path / "log"))
    eventually(lambda: "listening" in log.read_text())
    assert stop(booted) == 0 and "heard b'\\n'" in log.read_text()


def test_a_machine_that_stops_by_itself_is_a_failure(run, build, home, programs):
    run("image", "pack")
    programs("qemu-system-x86_64", "exit 0")
    assert "has stopped" in Home(home).run("image", "boot", build.folder, status=1).stderr
