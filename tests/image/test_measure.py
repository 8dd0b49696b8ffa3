"""The predictions, on a miniature build. test_measure_boots.py has them meet real firmware."""

import hashlib
import json
import struct

import pytest
from pydantic import TypeAdapter

from keyturn.errors import InputError
from keyturn.image.measure import firmware, images, pcrs, tdx, volumes
from keyturn.image.measure.executable import Executable
from keyturn.image.shape import Shape
from keyturn_attestation.claims import Image, platform_of
from tests.support import builds
from tests.support.builds import GIB, KERNEL, SECTIONS, executable, ovmf, put, smbios

OTHER_KERNEL = executable({".text": b"another"})


@pytest.fixture
def build(tmp_path):
    return builds.make_build(tmp_path / "build")


@pytest.fixture
def tables(tmp_path):
    return builds.make_tables(tmp_path / "tables")


@pytest.fixture
def changed(build, tables):
    """The registers that differ from those of the build as it was made."""

    def registers(shape):
        return {k: v for image in images(build, shape, tables).values() for k, v in image.items()}

    before = registers(Shape())
    return lambda **shape: {k for k, v in registers(Shape(**shape)).items() if v != before[k]}


def chain(*events):
    register = bytes(32)
    for event in events:
        register = hashlib.sha256(register + hashlib.sha256(event).digest()).digest()
    return register.hex()


def test_pcr9_covers_the_command_line_and_the_archive_that_the_stub_adds(build):
    def header(inode, mode, size, name_size):
        return (
            f"070701{inode:0>8}{mode:0>8}{0:016}{1:08}{0:08}{size:0>8}{0:032}{name_size:0>8}{0:08}"
        )

    archive = header("1", "416d", "0", "7") + ".extra\0\0\0\0"
    archive += header("2", "8124", "5", "12") + ".extra/os-release\0ID=x\n\0\0\0"
    archive += header("0", "0", "0", "B") + "TRAILER!!!\0\0\0\0"
    build.uki.write_bytes(executable(SECTIONS | {".cmdline": b" a\tb \n\0"}))
    assert pcrs(build)["pcr9"] == chain(b"a\0 \0b\0\0\0", b"initrd\0\0" + archive.encode())


def test_pcr11_takes_the_sections_in_the_stubs_order(build):
    names = [".linux", ".osrel", ".cmdline", ".initrd", ".sbat"]
    events = [event for name in names for event in (name.encode() + b"\0", SECTIONS[name])]
    assert pcrs(build)["pcr11"] == chain(*events)


def test_firmware_measures_all_of_an_executable_but_its_signature():
    plain = executable({".text": b"code", ".data": b"data"}) + b"trailing"
    measured = plain[: builds.CHECKSUM] + plain[builds.CHECKSUM + 4 : builds.CERTIFICATES]
    measured += plain[builds.CERTIFICATES + 8 :]
    signed = executable({".text": b"code", ".data": b"data"}, b"signature")
    assert Executable(plain, "").authenticode() == measured
    assert Executable(signed, "").authenticode() == measured.removesuffix(b"trailing")


def test_recorded_machines_logged_the_events_that_are_constant(build, vectors):
    azure = json.loads((vectors / "tpm/azure-snp-vtpm.json").read_text())["tpm_quote"]["pcrs"]
    assert [pcrs(build)[f"pcr{n}"] for n in (2, 13)] == [azure[2], azure[13]]
    log = (vectors / "tdx/v4-ccel/ccel.bin").read_bytes()
    events = [tdx._variable(*tdx.SECURE_BOOT_OFF[0]), tdx.CALLING_BOOT_OPTION]
    assert all(hashlib.sha384(event).digest() in log for event in events + tdx.LEAVING_FIRMWARE)


@pytest.mark.parametrize(
    ("section", "data", "registers"),
    [
        (".linux", OTHER_KERNEL, {"pcr4", "pcr11"}),
        (".cmdline", b"quiet rdinit=/bin/sh", {"pcr4", "pcr9", "pcr11"}),
        (".initrd", b"another", {"pcr4", "pcr9", "pcr11"}),
        (".ucode", b"microcode", {"pcr4", "pcr9", "pcr11"}),
        (".pcrsig", b"{}", {"pcr4", "pcr9"}),
        (".text", b"another stub", {"pcr4"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_section_shows_in_its_pcrs(build, changed, section, data, registers):
    build.uki.write_bytes(executable(SECTIONS | {section: data}))
    assert changed() == registers


@pytest.mark.parametrize(
    ("file", "data", "registers"),
    [
        ("keyturn.vmlinuz", OTHER_KERNEL, {"measurement", "rtmr1"}),
        ("keyturn.initrd", b"another", {"measurement", "rtmr2"}),
        ("keyturn.cmdline", b"quiet rdinit=/bin/sh", {"measurement", "rtmr2"}),
        ("snp.fd", ovmf(drivers={"BdsDxe": b"another"}), {"measurement"}),
        ("tdx.fd", ovmf(variables=b"", drivers={}), {"mrtd"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_file_of_a_direct_boot_shows_in_its_registers(build, changed, file, data, registers):
    (build.folder / file).write_bytes(data)
    assert changed() == registers


def test_the_machines_shape_shows(changed, tables):
    assert changed(cpus=8) == changed(cpu_type="EPYC-Turin") == {"measurement"}
    builds.make_tables(tables.folder, memory_gib=64)
    assert changed(memory_gib=64) == {"rtmr0"}
    with pytest.raises(InputError, match="with 64 GiB, not 128"):
        changed()


@pytest.mark.parametrize(
    "name", ["etc/acpi/tables", "etc/acpi/rsdp", "bootorder", "opt/ovmf/X-PciMmio64Mb"]
)
def test_what_the_host_tells_the_firmware_shows_in_rtmr0(changed, tables, name):
    put(tables, name, b"other")
    assert changed() == {"rtmr0"}


def test_rtmr0_has_the_machines_make_but_not_its_serial_number(changed, tables):
    (tables.folder / "DMI").write_bytes(smbios(serial=b"0002", uuid=b"u" * 16, oem=b"b"))
    assert not changed()
    (tables.folder / "DMI").write_bytes(smbios(maker=b"Else"))
    assert changed() == {"rtmr0"}


def test_the_firmwares_own_pages_are_cut_out_of_the_tds_memory(build, tables):
    hand_off = tdx._hand_off(tdx._sections(build.firmware("tdx")), tables.memory())
    assert list(struct.iter_unpack("<24xI4xQQ", hand_off[56:])) == [
        (7, 0, 0x800000),
        (0, 0x800000, 0x1000),
        (7, 0x801000, 0x8000),
        (0, 0x809000, 0x2000),
        (7, 0x80B000, 2 * GIB - 0x80B000),
        (7, 4 * GIB, 126 * GIB),
    ]


def test_confining_erases_and_patches_drivers_and_leaves_a_sound_firmware():
    stock = ovmf()
    changed, file = firmware.confined(stock), builds.DRIVERS_FILE
    drivers = volumes.unpacked(changed)
    assert [name for name, code in builds.STOCK_DRIVERS.items() if code in drivers] == ["BdsDxe"]
    assert all(bytes.fromhex(patched) in drivers for _, patched in firmware.PATCHES.values())
    assert (changed[:file], changed[0x3000:]) == (stock[:file], stock[0x3000:])
    assert sum(changed[file : file + 24]) % 256 == sum(stock[file : file + 24]) % 256
    end = file + int.from_bytes(changed[file + 20 : file + 23], "little")
    assert set(changed[end:0x3000]) == {0xFF}


@pytest.mark.parametrize("name", [*firmware.PATCHES, "Fat", "ALaterReleasesDriver", ""])
def test_one_driver_left_as_it_was_is_refused(build, name):
    drivers = {each: bytes.fromhex(patched) for each, (_, patched) in firmware.PATCHES.items()}
    build.firmware("snp").write_bytes(ovmf(drivers=drivers))
    assert "snp" in images(build, Shape(), None)
    drivers[name] = builds.STOCK_DRIVERS.get(name, b"code")
    build.firmware("snp").write_bytes(ovmf(drivers=drivers))
    with pytest.raises(InputError, match="would start programs"):
        images(build, Shape(), None)


def test_measure_prints_images_that_a_policy_can_pin(run, build, tables):
    output = run("image", "measure", build.folder, "--tdx-tables", tables.folder, "--cpus", 8)
    result = json.loads(output.out)
    assert result["images"] == images(build, Shape(cpus=8), tables) and not output.err
    assert list(result["images"]) == ["azure", "snp", "tdx"] and "incomplete" not in result
    for platform, image in result["images"].items():
        assert platform_of(TypeAdapter(Image).validate_python(image)) == platform


def test_without_the_hosts_tables_rtmr0_is_not_guessed(run, build):
    output = run("image", "measure", build.folder, "--json")
    result = json.loads(output.out)
    assert list(result["images"]) == ["azure", "snp"] and "--tdx-tables" in output.err
    assert list(result["incomplete"]["tdx"]) == ["mrtd", "rtmr1", "rtmr2", "rtmr3"]


def test_a_simulated_build_has_only_pcrs(run, tmp_path, tables):
    build = builds.make_build(tmp_path / "simulated", "simulated")
    output = run("image", "measure", build.folder)
    assert json.loads(output.out)["images"] == {"azure": pcrs(build)} and not output.err
    refused = run("image", "measure", build.folder, "--tdx-tables", tables.folder, status=2)
    assert "does not boot on TDX" in refused.err


@pytest.mark.parametrize(
    ("file", "data", "cause"),
    [
        ("build/keyturn.efi", b"", "not a UEFI executable"),
        ("build/keyturn.efi", executable(SECTIONS)[:-600], "cut short"),
        ("build/keyturn.efi", KERNEL, "no .linux section"),
        ("build/keyturn.efi", executable(SECTIONS | {".sdmagic": b"systemd-stub 258"}), "stub 257"),
        ("build/keyturn.efi", executable(SECTIONS | {".profile": b"ID=a"}), "cannot be predicted"),
        ("build/keyturn.cmdline", b"quiet\r\n", "no line ending"),
        ("build/snp.fd", ovmf(), "would start programs"),
        ("build/snp.fd", ovmf(drivers={"PciBusDxe": b"a later one"}), "PciBusDxe is not the one"),
        ("build/snp.fd", ovmf()[: builds.DRIVERS_FILE + 150], "is damaged"),
        ("build/snp.fd", b"", "not OVMF"),
        ("build/snp.fd", ovmf(drivers={})[:-100], "not the AmdSev build"),
        ("build/tdx.fd", ovmf(), "Secure Boot keys"),
        ("build/tdx.fd", b"", "not the IntelTdx build"),
        ("build/tdx.fd", ovmf(variables=b"")[:-100], "not the IntelTdx build"),
        ("tables/etc/acpi/tables/raw", b"", "etc/acpi/tables is cut short"),
        ("tables/etc/e820/raw", b"short", "etc/e820 is cut short"),
        ("tables/DMI", smbios()[:-6], "DMI is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_give_a_wrong_answer_is_refused(
    run, tmp_path, build, tables, file, data, cause
):
    (tmp_path / file).write_bytes(data)
    output = run("image", "measure", "build", "--tdx-tables", "tables", status=2)
    assert cause in output.err and not output.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere", "has no build.json"),
        ("build --cpu-type host", "EPYC-Genoa"),
        ("build --cpus 1000000000", "1 to 4096 CPUs"),
        ("build --tdx-tables nowhere", "cannot read nowhere"),
    ],
)
def test_a_wrong_argument_is_named(run, build, arguments, cause):
    assert cause in run("image", "measure", *arguments.split(), status=2).err
