"""The h100 profile, as far as it can be judged with no GPU and without NVIDIA's installer."""

import hashlib
import subprocess
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from image.builder import assembly, nvidia
from image.builder.places import RECIPE
from keyturn.errors import InputError
from keyturn.image.build import Description

PROFILE = RECIPE / "mkosi.profiles/h100"
UNITS = [tree / "mkosi.extra/usr/lib/systemd/system" for tree in (RECIPE, PROFILE)]
INSTALLER = b"#!/bin/sh\n"


@pytest.fixture
def supplied(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "SUPPLIED", tmp_path / "supplied")
    nvidia.SUPPLIED.mkdir()
    return nvidia.SUPPLIED


def service(name):
    """Each setting's words, from the unit and from its drop-ins."""
    parts = name.split("-")
    folders = [name, *("-".join(parts[:count]) + "-" for count in range(1, len(parts)))]
    patterns = [f"{name}.service", *(f"{folder}.service.d/*.conf" for folder in folders)]
    settings = defaultdict(list)
    for path in (path for tree in UNITS for pattern in patterns for path in tree.glob(pattern)):
        for line in path.read_text().splitlines():
            key, _, value = line.partition("=")
            settings[key] += value.split()
    return settings


def test_the_locked_driver_is_one_release_that_cuda_13_runs_on():
    driver = nvidia.locked()
    assert int(driver.version.partition(".")[0]) >= 580
    assert driver.name == f"NVIDIA-Linux-x86_64-{driver.version}.run"
    assert len(bytes.fromhex(driver.sha256)) == 32


def test_a_missing_installer_is_asked_for(supplied, tmp_path):
    driver = nvidia.locked()
    message = driver.stage(tmp_path)
    assert all(fact in message for fact in ("missing", driver.url, driver.sha256, str(supplied)))


def test_only_the_locked_installer_reaches_the_build_script(supplied, tmp_path):
    locked, digest = nvidia.locked(), hashlib.sha256(INSTALLER).hexdigest()
    (supplied / locked.name).write_bytes(INSTALLER)

    message = locked.stage(tmp_path)
    assert digest in message and locked.sha256 in message
    assert not (tmp_path / nvidia.STAGED).exists()

    assert replace(locked, sha256=digest).stage(tmp_path) is None
    assert (tmp_path / nvidia.STAGED).read_bytes() == INSTALLER
    assert f"$SRCDIR/{nvidia.STAGED}" in (PROFILE / "mkosi.build.chroot").read_text()


def test_the_gpu_takes_work_after_the_attester_and_before_the_engine():
    order = ["gpu-devices", "gpu-keeper", "attester", "gpu-ready", "engine"]
    for first, second in pairwise(order):
        later = service(f"keyturn-{second}")
        assert f"keyturn-{first}.service" in set(later["Requires"]) & set(later["After"])
    assert service("keyturn-attester")["Type"] == ["notify"]


def test_the_gpu_is_open_to_those_who_need_it_and_to_no_other():
    names = {path.stem for tree in UNITS for path in tree.glob("keyturn-*.service")}
    users = {name for name in names if "keyturn-gpu" in service(name)["SupplementaryGroups"]}
    assert users == {f"keyturn-{one}" for one in ("attester", "engine", "gpu-keeper", "gpu-ready")}
    for settings in map(service, users):
        assert "char-nvidia*" in settings["DeviceAllow"] and "/dev/nvidia0" in settings["BindPaths"]
        assert not settings["ProcSubset"]  # NVIDIA's libraries read /proc/driver


@pytest.mark.parametrize("gpus", [0, 1, 2])
def test_devices_are_made_for_exactly_one_gpu(gpus, tmp_path):
    for number in range(gpus):
        (tmp_path / f"driver/nvidia/gpus/0000:0{number}:00.0").mkdir(parents=True)
    (tmp_path / "devices").write_text(
        "195 nvidia\n195 nvidiactl\n 99 nvidia-uvm\n240 nvidia-caps\n"
    )
    script = (PROFILE / "mkosi.extra/usr/libexec/keyturn/make-gpu-devices").read_text()
    script = 'mknod() { echo "$@"; }\n' + script.replace("/proc", str(tmp_path))
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    if gpus == 1:
        assert done.returncode == 0 and done.stdout.splitlines() == [
            "-m 660 /dev/nvidiactl c 195 255",
            "-m 660 /dev/nvidia0 c 195 0",
            "-m 660 /dev/nvidia-uvm c 99 0",
            "-m 660 /dev/nvidia-uvm-tools c 99 1",
        ]
    else:
        assert done.returncode and not done.stdout and f"found {gpus}" in done.stderr


@pytest.mark.image
@pytest.mark.timeout(3600)
def test_without_the_installer_the_rest_is_built_and_nothing_is_kept(supplied, tmp_path, capfd):
    with pytest.raises(InputError, match=nvidia.locked().name):
        assembly.build(Description(release="1.0.0", profile="h100"), tmp_path / "out/image")
    assert "Generating unified kernel image" in capfd.readouterr().err
    assert not any((tmp_path / "out").iterdir())
