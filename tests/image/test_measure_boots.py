"""Debian's firmware for SEV-SNP and TDX, started under emulation, against the predictions.

There it has no RTMRs. The SEV-SNP build has a TPM, though, and gives it the same events.
"""

import base64
import hashlib
import io
import lzma
import shutil
import subprocess
import tarfile
import time
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import pytest
from sevsnpmeasure.ovmf import OVMF
from sevsnpmeasure.sev_hashes import SevHashes

from image.builder import assembly, debian, tools
from image.builder.places import TOOLS
from keyturn.image.build import Build
from keyturn.image.disks import Disks
from keyturn.image.measure import HostTables, direct, firmware, tdx
from keyturn.image.qemu import QEMU, Vm
from keyturn.image.shape import Shape

pytestmark = pytest.mark.image

# The tables are copied as docs/releases.md says.
INIT = """#!/busybox sh
/busybox mkdir -p /bin /sys /out/tables; /busybox --install -s /bin
mount -t sysfs - /sys; mount -t securityfs - /sys/kernel/security
insmod /efivarfs.ko; insmod /qemu_fw_cfg.ko; mount -t efivarfs - /sys/firmware/efi/efivars
cd /sys/firmware/qemu_fw_cfg/by_name
cp -rL --parents bootorder etc/acpi etc/e820 etc/table-loader opt etc/tpm /out/tables
cp /sys/firmware/dmi/tables/DMI /out/tables
cp -r /sys/firmware/efi/efivars /sys/class/tpm/tpm0/pcr-sha384 /out
cat /sys/kernel/security/tpm0/binary_bios_measurements > /out/log
echo FOUND $(tar -czC /out . | base64 -w0) END
"""
# As a shim, the stub alone does nothing but complain.
STUB, STUB_RAN = "usr/lib/systemd/boot/efi/linuxx64.efi.stub", b"lacks .linux section"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    tools.install()
    wanted = ("linux-image", "systemd-boot-efi")
    debs = [deb for deb in debian.locked("simulated") if deb.name.startswith(wanted)]
    debian.unpack(debs + debian.locked("firmware"), folder := tmp_path_factory.mktemp("packages"))
    return folder


@pytest.fixture(scope="module")
def build(tmp_path_factory, packages):
    build, root = Build(tmp_path_factory.mktemp("build")), tmp_path_factory.mktemp("root")
    for machine in ("snp", "tdx"):
        stock = (packages / assembly.FIRMWARE[machine]).read_bytes()
        build.firmware(machine).write_bytes(firmware.prepared(machine, stock))
    for module in ("efivarfs.ko", "qemu_fw_cfg.ko"):
        packed = next(packages.rglob(f"{module}.xz"))
        (root / module).write_bytes(lzma.decompress(packed.read_bytes()))
    shutil.copy(TOOLS / "usr/bin/busybox", root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    packing = f"ls | ./busybox cpio -o -H newc > {build.initrd}"
    subprocess.run(packing, shell=True, cwd=root, check=True)
    shutil.copy(next(packages.glob("boot/vmlinuz-*")), build.kernel)
    build.command_line.write_text("console=ttyS0 quiet")
    return build


@contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def emulated(vm):
    """The machine's real arguments, less what needs its hardware."""
    arguments = vm.arguments(Path("no TPM"))
    kept = ["-cpu", "max", "-nodefaults", "-no-user-config", "-no-reboot"]
    for option, value in batched(arguments[3:], 2, strict=True):
        if option not in ("-accel", "-cpu", "-object", "-serial") and "vfio-pci" not in value:
            value = value.replace(",confidential-guest-support=guest", "")
            kept += [option, value.replace("restrict=off", "restrict=on")]
    return kept


@pytest.fixture
def boot(build, tmp_path):
    """The console, once the guest has reported or the firmware has given up."""

    def boot(machine, *options):
        vm = Vm(build, Disks(tmp_path), machine, Shape(1, memory_gib=3), "127.0.0.1", 0, "41:00.0")
        for drive in vm.drives:
            drive.write_bytes(bytes(4096))
        console, socket = tmp_path / "console", tmp_path / "tpm"
        console.write_bytes(b"")
        socket.unlink(missing_ok=True)
        swtpm = f"swtpm socket --tpm2 --tpmstate dir={tmp_path} --ctrl type=unixio,path={socket}"
        tpm = f"-chardev socket,id=tpm,path={socket} -tpmdev emulator,id=tpm,chardev=tpm "
        tpm += "-device tpm-crb,tpmdev=tpm"
        with running(*swtpm.split()):
            while not socket.exists():
                time.sleep(0.1)
            options += "-serial", f"file:{console}", *tpm.split()
            with running(QEMU, *emulated(vm), *options) as qemu:
                while not any(end in console.read_bytes() for end in (b" END", b"No bootable")):
                    assert qemu.poll() is None
                    time.sleep(0.2)
        return console.read_bytes()

    return boot


def found(console, folder):
    archive = base64.b64decode(console.split(b"FOUND ")[1].split()[0])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def test_tdx_firmware_boots_the_kernel_and_has_the_predicted_variables(
    boot, build, packages, tmp_path
):
    assert b"verification failed" in boot("tdx", "-bios", packages / assembly.FIRMWARE["tdx"])
    guest = found(boot("tdx"), tmp_path / "guest")
    variables = {path.name: path.read_bytes()[4:] for path in (guest / "efivars").iterdir()}
    predicted = [(tdx.GLOBAL, "BootOrder", bytes(2)), (tdx.GLOBAL, "Boot0000", tdx._boot_option())]
    for vendor, name, value in predicted + tdx.SECURE_BOOT_OFF:
        assert variables.get(f"{name}-{vendor}", b"") == value
    tables = HostTables(guest / "tables")
    assert tables.memory_gib() == 3 and len(tdx.rtmr0(build, tables)) == 96


def test_snp_firmware_starts_no_shim_and_measures_as_predicted(boot, build, packages, tmp_path):
    # QEMU would add this table to the launch digest, and the firmware checks the files by it.
    hashes = SevHashes(build.kernel, build.initrd, direct.command_line(build, "snp"))
    (table := tmp_path / "hashes").write_bytes(hashes.construct_table())
    address = OVMF(build.firmware("snp")).sev_hashes_table_gpa()
    options = "-device", f"loader,file={table},addr={address}", "-shim", packages / STUB
    assert STUB_RAN in boot("snp", "-bios", packages / assembly.FIRMWARE["snp"], *options)
    console = boot("snp", *options)
    assert STUB_RAN not in console

    guest, predicted = found(console, tmp_path / "guest"), tdx.registers(build)
    kernel, initrd = (bytes.fromhex((guest / f"pcr-sha384/{n}").read_text()) for n in (4, 9))
    log = (guest / "log").read_bytes()
    for event in tdx.LEAVING_FIRMWARE:  # a TPM has these in PCR 5
        kernel = hashlib.sha384(kernel + hashlib.sha384(event).digest()).digest()
    assert (kernel.hex(), initrd.hex()) == (predicted["rtmr1"], predicted["rtmr2"])
    acpi = [hashlib.sha384(table).digest() for table in HostTables(guest / "tables").acpi()]
    assert len(acpi) == log.count(b"ACPI DATA") and sorted(acpi, key=log.index) == acpi
