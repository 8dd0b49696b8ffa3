"""What can be told from the recipe and its locks, with no build."""

import re
import subprocess
from typing import get_args

import pytest

from image.builder import python, sbom, tools
from image.builder.packages import read_lock
from image.builder.places import LOCKS, RECIPE
from keyturn.image.build import Profile
from keyturn.image.qemu import GUEST_PORT

TREE = RECIPE / "mkosi.extra"
UNITS = TREE / "usr/lib/systemd/system"
FILES = [path for path in RECIPE.rglob("*") if path.is_file() and "builder" not in path.parts]
SCRIPTS = [path for path in FILES if path.read_bytes().startswith(b"#!")]


def listed(conf, setting):
    blocks = re.findall(rf"^{setting}=(.*(?:\n .*)*)", conf.read_text(), re.MULTILINE)
    return re.sub("#.*", "", " ".join(block + "\n" for block in blocks)).split()


def locked(name):
    return {package.name for package in read_lock(name)}


@pytest.mark.parametrize("profile", get_args(Profile))
def test_the_lock_has_what_a_profile_installs_and_no_way_in(profile):
    confs = RECIPE / "mkosi.conf", RECIPE / "mkosi.profiles" / profile / "mkosi.conf"
    wanted = {name for conf in confs for name in listed(conf, "(?:Build)?Packages")}
    assert "systemd" in wanted and wanted <= locked(profile)
    assert not locked(profile) & {"apt", "openssh-server", "sudo", "udev", "cloud-init"}


def test_the_lock_has_the_tools():
    assert set(tools.PACKAGES) <= locked("tools")


@pytest.mark.parametrize("name", ["tools", "firmware", "python", *get_args(Profile)])
def test_a_lock_gives_each_package_a_hash_and_names_no_host(name):
    packages = read_lock(name)
    assert len(packages) == len(locked(name)) > 0
    assert all(re.fullmatch("[0-9a-f]{64}", package.sha256) for package in packages)
    assert "://" not in (LOCKS / f"{name}.txt").read_text()


def test_the_image_has_the_python_and_the_wheels_that_the_tests_run_on():
    (interpreter,) = [package for package in read_lock("python") if package.name == "python"]
    assert interpreter.version.startswith(f"{python.VERSION}.")
    hashes = sbom.wheel_hashes()
    wheels = [tuple(line.split("==")) for line in python.WHEELS.read_text().split()]
    assert all(hashes.get(wheel) for wheel in wheels), "run `make image-lock`"
    names = {name for name, _ in wheels}
    assert {"vllm", "gunicorn"} <= names and not names & {"pytest", "pip", "uv"}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_can_run_and_stops_at_its_first_error(script):
    subprocess.run(["bash", "-n", script], check=True)
    assert script.stat().st_mode & 0o100 and re.search("^set -eu", script.read_text(), re.MULTILINE)


def test_each_service_has_a_user_of_its_own():
    defined = re.findall(r"u! (\S+) +(\d+)", (TREE / "usr/lib/sysusers.d/keyturn.conf").read_text())
    services = {path.stem: listed(path, "User") for path in UNITS.glob("keyturn-*.service")}
    assert services == {name: [name] for name, _ in defined}
    assert len({number for _, number in defined}) == len(defined)
    kernels = listed(UNITS / "keyturn-engine.service", "TemporaryFileSystem")
    assert f"uid={dict(defined)['keyturn-engine']}," in kernels[0]


def test_units_ask_only_for_units_and_programs_that_exist():
    texts = [path.read_text() for path in FILES if "systemd/system" in str(path)]
    names = {path.name for path in FILES}
    ours = r"(?:keyturn-[\w-]+|lock-down|host-disks|quiet-kernel|first-start)\.(?:service|socket)"
    asked = {name for text in texts for name in re.findall(ours, text)}
    asked |= {name for text in texts for name in re.findall(r"/usr/libexec/keyturn/(\S+)", text)}
    assert len(asked) > 10 and asked <= names


def test_socket_firewall_and_qemu_agree_on_the_port():
    assert listed(UNITS / "keyturn-gateway.socket", "ListenStream") == [str(GUEST_PORT)]
    assert re.findall(r"dport (\d+)", (TREE / "etc/nftables.conf").read_text()) == [str(GUEST_PORT)]


def test_only_the_simulated_profile_can_simulate():
    simulating = [path for path in FILES if "image-simulated" in path.read_text()]
    assert [path.relative_to(RECIPE).parts[:2] for path in simulating] == [
        ("mkosi.profiles", "simulated")
    ]


def test_systemd_takes_no_credentials_from_the_host():
    assert "systemd.import_credentials=no" in listed(RECIPE / "mkosi.conf", "KernelCommandLine")
