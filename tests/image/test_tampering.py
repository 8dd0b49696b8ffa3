"""What a host might change. The untouched image's boot, in test_service.py, is the control."""

import os
import re
import shutil

import pytest

from keyturn.image import settings_disk
from keyturn.image.build import Build
from keyturn.image.measure import direct
from tests.support.machine import altered

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]

CORRUPTED = "dm-verity device corrupted"


@pytest.fixture
def machine(make_machine, built, builds, request):
    """With a build of its own to spoil."""
    folder = builds / re.sub(r"\W", "-", request.node.name)
    return make_machine(Build(shutil.copytree(built.folder, folder, copy_function=os.link)))


def spoil_model(machine):
    weights = (machine.model / "model.safetensors").read_bytes()[-64:]
    altered(machine.disks.model, weights, bytes(64))


def test_a_changed_block_of_the_root_stops_the_boot(machine):
    altered(machine.build.disk, b"echo 1 >/proc/sys/kernel/mod", b"echo 0 >/proc/sys/kernel/mod")
    assert CORRUPTED in machine.console_of_failed_boot()


def test_another_python_volume_stops_the_boot(machine):
    volume, size = machine.build.python, machine.build.python.stat().st_size
    with volume.open("rb") as file:
        head = file.read(1 << 20)
    volume.unlink()
    volume.write_bytes(head)
    os.truncate(volume, size)
    assert CORRUPTED in machine.console_of_failed_boot()


def test_a_changed_block_of_the_model_stops_the_boot(machine):
    spoil_model(machine)
    assert CORRUPTED in machine.console_of_failed_boot()


@pytest.mark.parametrize(
    "offer",
    [
        "io.systemd.stub.kernel-cmdline-extra=systemd.debug_shell=ttyS0",
        "io.systemd.credential:passwd.plaintext-password.root=open",
    ],
    ids=["arguments", "credentials"],
)
def test_what_comes_through_smbios_stops_the_boot(machine, offer):
    assert "through SMBIOS" in machine.console_of_failed_boot("-smbios", f"type=11,value={offer}")


def test_settings_beyond_the_schema_stop_the_boot(machine):
    disk = settings_disk.read(machine.disks.settings)
    settings = disk.supplies.settings + "trust_remote_code = true\n"
    supplies = disk.supplies.model_copy(update={"settings": settings})
    settings_disk.write(
        other := machine.folder / "other", disk.model_copy(update={"supplies": supplies})
    )
    machine.at_the_last_moment = f"cp {other} {machine.disks.settings}"
    console = machine.console_of_failed_boot("-smbios", "type=11,value=as Azure has them")
    assert "the settings disk: appliance.toml: engine.trust_remote_code: unknown key" in console


def test_another_command_line_fails_verification(machine):
    """The image's own bytes, so PCR 11 shows nothing."""
    line = machine.build.command_line.read_text() + " init_on_free=0"
    machine.start("-kernel", machine.build.uki, "-append", line)
    verdict = machine.verdict(machine.policy, status=1)
    (reason,) = verdict["reasons"]
    assert "pcr9" in reason and "pcr12" in reason and "pcr11" not in reason

    def found(pin):
        return f'{pin[1]} = "{verdict["claims"]["cpu"]["registers"][pin[1]]}"'

    machine.policy.write_text(re.sub(r'(pcr\d+) = "\w+"', found, machine.policy.read_text()))
    assert machine.verdict(machine.policy)["accepted"]
    machine.stop()


@pytest.mark.parametrize(("platform", "runs"), [("tdx", True), ("snp", False)])
def test_the_hosts_acpi_code_runs_only_where_it_is_measured(machine, platform, runs):
    """With each platform's command line. A spoilt model ends the boot early."""
    port = b"\x5b\x80PORT\x01\x0b\xf8\x03\x01" + b"\x5b\x81\x0bPORT\x01DATA\x08"
    stores = b"".join(b"\x70\x0a%cDATA" % letter for letter in b"AML RAN\n")
    (table := machine.folder / "table").write_bytes(port + stores)
    spoil_model(machine)
    console = machine.console_of_failed_boot(
        *("-acpitable", f"sig=SSDT,data={table}"),
        *("-kernel", machine.build.kernel, "-initrd", machine.build.initrd),
        *("-append", direct.command_line(machine.build, platform) + " loglevel=7"),
    )
    assert ("AML RAN" in console) == runs
    assert "Brought up 1 node, 2 CPUs" in console
    assert "DHCPv4 address" in console and CORRUPTED in console
