"""Debian's firmware for SEV-SNP and TDX, started under emulation, against the predictions.

There it has no RTMRs. The stock SEV-SNP build has a TPM, though, and gives it the same events.
"""

import base64
import hashlib
import io
import lzma
import shutil
import struct
import subprocess
import tarfile
import time
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import psutil
import pytest
from sevsnpmeasure.ovmf import OVMF
from sevsnpmeasure.sev_hashes import SevHashes

from image.builder import assembly, debian, tools
from image.builder.places import TOOLS
from keyturn.image.build import Build
from keyturn.image.disks import Disks
from keyturn.image.measure import HostTables, direct, firmware, tdx
from keyturn.image.measure.events import uefi_string
from keyturn.image.qemu import QEMU, Vm
from keyturn.image.shape import Shape
from tests.support import builds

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
RAN, GAVE_UP, BOOTED = b"HOST'S PROGRAM", b"No bootable", b" END"
# It needs no console: mov dx, 0x3f8; for each letter, mov al and out dx, al; ret
CODE = b"\x66\xba\xf8\x03" + b"".join(b"\xb0%c\xee" % letter for letter in RAN) + b"\xc3"
PROGRAM = builds.executable({".text": CODE})
DRIVER = PROGRAM[:156] + b"\x0b" + PROGRAM[157:]  # the same, in the subsystem of drivers


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    tools.install()
    debs = [deb for deb in debian.locked("simulated") if deb.name.startswith("linux-image")]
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
    build.command_line.write_text("console=ttyS0 quiet no_timer_check")  # for a busy machine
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
    """The console, once the guest has reported or run the program, or the firmware has given up.

    A firmware that halts says nothing, and spins until its processor time is spent.
    """

    def boot(machine, *options, cpu_seconds=120):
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
                while not any(end in console.read_bytes() for end in (RAN, GAVE_UP, BOOTED)):
                    assert qemu.poll() is None
                    if psutil.Process(qemu.pid).cpu_times().user > cpu_seconds:
                        break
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


def hashed(build, folder, kernel=None, machine="snp"):
    """QEMU would add this table to the launch digest, and the firmware checks the files by it."""
    hashes = SevHashes(kernel or build.kernel, build.initrd, direct.command_line(build, machine))
    (table := folder / "hashes").write_bytes(hashes.construct_table())
    address = OVMF(build.firmware("snp")).sev_hashes_table_gpa()
    return "-kernel", kernel or build.kernel, "-device", f"loader,file={table},addr={address}"


@pytest.fixture
def stock(packages):
    return packages / assembly.FIRMWARE["snp"]


def test_snp_firmware_starts_nothing_from_a_disk(boot, stock, tmp_path):
    """Without the table, the kernel's loader gives up, as it does if the clock is invalid."""
    (folder := tmp_path / "esp/EFI/BOOT").mkdir(parents=True)
    (folder / "BOOTX64.EFI").write_bytes(PROGRAM)
    disk = "-drive", f"if=virtio,format=raw,readonly=on,file=fat:{tmp_path}/esp"
    assert RAN in boot("snp", *disk, "-bios", stock)
    console = boot("snp", *disk)
    assert GAVE_UP in console and RAN not in console


@pytest.mark.parametrize("name", ["shim", r"EFI\BOOT\BOOTX64.EFI"])
def test_snp_firmware_halts_at_a_file_with_no_hash(boot, build, stock, tmp_path, name):
    """The second name is tried once the kernel has failed, as this piece of one does."""
    (kernel := tmp_path / "kernel").write_bytes(build.kernel.read_bytes()[: 1 << 16])
    (program := tmp_path / "program").write_bytes(PROGRAM)
    options = *hashed(build, tmp_path, kernel), "-fw_cfg", f"etc/boot/{name},file={program}"
    assert RAN in boot("snp", *options, "-bios", stock, cpu_seconds=12)
    assert not boot("snp", *options, cpu_seconds=12)


def test_snp_firmware_boots_the_kernel_and_no_option_rom(boot, build, stock, tmp_path):
    blocks = 1 + len(DRIVER) // 512  # and padding, as the firmware overlooks a ROM of 2 KiB
    header = struct.pack("<HHIHH10xHH2x", 0xAA55, blocks, 0xEF1, 11, 0x8664, 512, 28)
    header += struct.pack("<4s6xH4xH2xBB2x", b"PCIR", 24, blocks, 3, 0x80)
    (rom := tmp_path / "rom").write_bytes(header.ljust(512, b"\0") + DRIVER + bytes(2048))
    options = *hashed(build, tmp_path), "-device", f"pci-testdev,romfile={rom}"
    assert RAN in boot("snp", *options, "-bios", stock)
    console = boot("snp", *options)
    assert BOOTED in console and RAN not in console


def variable(name, value):
    name = uefi_string(name)
    stored = struct.pack("<HHI28xII", 0x55AA, 0x3F, 7, len(name), len(value))
    stored += tdx.GLOBAL.bytes_le + name + value
    return stored + b"\xff" * (-len(stored) % 4)


def test_snp_firmware_boots_the_kernel_and_takes_no_variables(boot, build, stock, tmp_path):
    """On hardware, the host would answer at the address of the ROM's variable store."""
    path = b"\4\4\x0e\0" + uefi_string("host") + b"\x7f\xff\4\0"
    option = struct.pack("<IH", 1, len(path)) + uefi_string("Host") + path
    variables = variable("Driver0000", option) + variable("DriverOrder", bytes(2))

    def options(original):
        rom, start = bytearray(original.read_bytes()), firmware.STORE_START + firmware.STORE_HEADER
        rom[start : start + len(variables)] = variables
        (tmp_path / "rom").write_bytes(rom)
        return *hashed(build, tmp_path), "-bios", tmp_path / "rom"

    (driver := tmp_path / "driver").write_bytes(DRIVER)
    assert RAN in boot("snp", *options(stock), "-fw_cfg", f"etc/boot/host,file={driver}")
    guest = found(boot("snp", *options(build.firmware("snp"))), tmp_path / "guest")
    names = {path.name.split("-")[0] for path in (guest / "efivars").iterdir()}
    assert "Timeout" in names and "Driver0000" not in names


def test_a_tdx_boot_is_measured_as_predicted(boot, build, stock, tmp_path):
    console = boot("tdx", *hashed(build, tmp_path, machine="tdx"), "-bios", stock)
    guest, predicted = found(console, tmp_path / "guest"), tdx.registers(build)
    kernel, initrd = (bytes.fromhex((guest / f"pcr-sha384/{n}").read_text()) for n in (4, 9))
    log = (guest / "log").read_bytes()
    for event in tdx.LEAVING_FIRMWARE:  # a TPM has these in PCR 5
        kernel = hashlib.sha384(kernel + hashlib.sha384(event).digest()).digest()
    assert (kernel.hex(), initrd.hex()) == (predicted["rtmr1"], predicted["rtmr2"])
    acpi = [hashlib.sha384(table).digest() for table in HostTables(guest / "tables").acpi()]
    assert len(acpi) == log.count(b"ACPI DATA") and sorted(acpi, key=log.index) == acpi
