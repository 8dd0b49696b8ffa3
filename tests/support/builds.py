"""A build's folder in miniature: files of the right formats, with nothing in them that runs."""

import lzma
import struct
from uuid import UUID

from keyturn.files import write_json
from keyturn.image.build import Build, Description
from keyturn.image.measure import HostTables, firmware
from keyturn.image.measure.events import uefi_string

GIB = 1 << 30
CHECKSUM, CERTIFICATES = 0x98, 0xE8  # their offsets in `executable`'s headers
FIRMWARE_SIZE, VARIABLES_SIZE, DRIVERS_FILE = 0x4000, 0x1000, 0x1078


def executable(sections, signature=b""):
    """It starts at its first section."""
    table, body = b"", b""
    for number, (name, data) in enumerate(sections.items(), 1):
        stored = data + bytes(-len(data) % 512)
        place = len(data), number << 16, len(stored), 1024 + len(body)
        table += struct.pack("<8s4I12xI", name.encode(), *place, 0x60000020)
        body += stored
    size = (len(sections) + 1) << 16
    headers = bytearray(
        struct.pack("<2s58xI4sHH12xHH", b"MZ", 64, b"PE", 0x8664, len(sections), 240, 2)
    )
    headers += struct.pack(
        "<H14xI12xII16xII4xH38xI128x", 0x20B, 1 << 16, 4096, 512, size, 1024, 10, 16
    )
    if signature:
        struct.pack_into("<I", headers, CHECKSUM, sum(signature))
        struct.pack_into("<II", headers, CERTIFICATES, 1024 + len(body), len(signature))
    return bytes(headers + table).ljust(1024, b"\0") + body + signature


KERNEL = executable({".text": b"kernel"})
SECTIONS = {
    ".sdmagic": b"#### LoaderInfo: systemd-stub 257.13 ####",
    ".sbat": b"sbat,1",
    ".osrel": b"ID=x\n",
    ".cmdline": b"quiet",
    ".initrd": b"initrd",
    ".linux": KERNEL,
}


STOCK_DRIVERS = {"BdsDxe": b"boot manager", "Fat": b"file system"} | {
    name: bytes.fromhex(stock) for name, (stock, _) in firmware.PATCHES.items()
}


def section(kind, data):
    return (4 + len(data)).to_bytes(3, "little") + bytes([kind]) + data + bytes(-len(data) % 4)


def firmware_file(kind, sections):
    header = bytes(18) + bytes([kind, 0]) + (24 + len(sections)).to_bytes(3, "little") + b"\xf8"
    return header + sections + b"\xff" * (-len(sections) % 8)


def driver(name, program):
    return firmware_file(7, section(0x10, program) + section(0x15, uefi_string(name)))


def volume(files):
    return section(0x17, (bytes(72) + files).ljust(0x1000, b"\xff"))


def ovmf(variables=b"a key", drivers=STOCK_DRIVERS):
    """As Debian ships it, with the tables for both SEV-SNP and TDX."""
    store = UUID("aaf32c78-947b-439a-a180-2e144ec37792").bytes_le + struct.pack("<I8x", 0x800)
    files = b"".join(driver(name, program) for name, program in drivers.items())
    volumes = volume(b"") + volume(files)
    packed = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le + b"\x18\0\1\0"
    packed += lzma.compress(volumes, lzma.FORMAT_ALONE, preset=0)
    file = firmware_file(0x0B, section(2, packed + bytes(-len(packed) % 4)))
    top = (1 << 32) - FIRMWARE_SIZE
    code = FIRMWARE_SIZE - VARIABLES_SIZE
    tdx = struct.pack("<4sIII", b"TDVF", 144, 1, 4) + b"".join(
        struct.pack("<IIQQII", *row)
        for row in [
            (VARIABLES_SIZE, code, top + VARIABLES_SIZE, code, 0, 1),
            (0, VARIABLES_SIZE, top, VARIABLES_SIZE, 1, 0),
            (0, 0, 0x809000, 0x2000, 2, 0),
            (0, 0, 0x800000, 0x1000, 3, 0),
        ]
    )
    snp = struct.pack("<4sIII III", b"ASEV", 28, 1, 1, 0x810000, 0x1000, 0x10)
    entries = {
        "e47a6535-984a-4798-865e-4685a7bf8ec2": 0x1000,
        "dc886566-984a-4798-a75e-5585a7bf67cc": 0xC00,
        "7255371f-3a3b-4b04-927b-1da6efa8d454": 0x810C00,
        "00f771de-1a7e-4fcb-890e-68c77e2fb44e": 0x80B004,
    }
    table = b"".join(struct.pack("<IH", n, 22) + UUID(guid).bytes_le for guid, n in entries.items())
    table += struct.pack("<H", len(table) + 18)
    table += UUID("96b582de-1fb2-45f7-baea-a366c55a082d").bytes_le + bytes(32)
    image = bytearray(b"\xff" * FIRMWARE_SIZE)
    parts = {0x48: store + variables, DRIVERS_FILE: file, 0x3000: tdx, 0x3400: snp}
    for start, data in (parts | {FIRMWARE_SIZE - len(table): table}).items():
        image[start : start + len(data)] = data
    return bytes(image)


def make_build(folder, profile="h100"):
    build = Build(folder)
    write_json(build.description_file, Description(release="1.2.0", profile=profile))
    build.uki.write_bytes(executable(SECTIONS))
    build.kernel.write_bytes(KERNEL)
    build.initrd.write_bytes(SECTIONS[".initrd"])
    build.command_line.write_bytes(SECTIONS[".cmdline"])
    for machine in ("snp", "tdx") if profile == "h100" else ():
        build.firmware(machine).write_bytes(firmware.prepared(machine, ovmf()))
    return build


def smbios(maker=b"QEMU", serial=b"0001", uuid=bytes(16), oem=b"a"):
    system = b"\1\x1b\0\1" + b"\1\0\0\2" + uuid + b"\6\0\0" + maker + b"\0" + serial + b"\0\0"
    return system + b"\x0b\5\0\2\1" + oem + b"\0\0" + b"\x7f\4\0\3\0\0"


def put(tables, name, data):
    (folder := tables.folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "raw").write_bytes(data)
    (folder / "size").write_text(f"{len(data)}\n")


def make_tables(folder, memory_gib=128):
    tables, loaded = HostTables(folder), ["etc/acpi/rsdp", "etc/acpi/tables"]
    memory = [(0xFEFFC000, 0x4000, 2), (0, 2 * GIB, 1), (4 * GIB, (memory_gib - 2) * GIB, 1)]
    put(tables, "etc/e820", b"".join(struct.pack("<QQI", *span) for span in memory))
    script = b"".join(struct.pack("<I124s", 1, name.encode()) for name in loaded)
    put(tables, "etc/table-loader", script.ljust(4096, b"\0"))
    for name in [*loaded, "bootorder", "opt/ovmf/X-PciMmio64Mb"]:
        put(tables, name, name.encode())
    (folder / "DMI").write_bytes(smbios())
    return tables
