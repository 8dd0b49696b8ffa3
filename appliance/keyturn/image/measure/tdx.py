"""A TD's registers, for a kernel that QEMU 10.1 or later boots directly.

The events are those of OVMF's IntelTdx build of August 2026. Other builds log others.
"""

import hashlib
import struct
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from sevsnpmeasure.ovmf import OVMF

from keyturn.errors import InputError
from keyturn.image.build import Build
from keyturn.image.measure import direct, firmware
from keyturn.image.measure.events import CALLING_BOOT_OPTION, SEPARATOR, replay, uefi_string
from keyturn.image.measure.executable import Executable
from keyturn.image.measure.tables import HostTables

METADATA = "e47a6535-984a-4798-865e-4685a7bf8ec2"
VARIABLES, HAND_OFF, SCRATCH = 1, 2, 3  # kinds of section
EXTENDED, ADDED_LATER = 1, 2  # their attributes
PAGE, CHUNK = 4096, 256
ACCEPTED, UNACCEPTED = 0, 7  # kinds of memory

GLOBAL = UUID("8be4df61-93ca-11d2-aa0d-00e098032b8c")
SECURITY = UUID("d719b2cb-3d3a-4596-a3bc-dad00e67656f")
SECURE_BOOT_OFF = [
    (GLOBAL, "SecureBoot", b"\0"),
    (GLOBAL, "PK", b""),
    (GLOBAL, "KEK", b""),
    (SECURITY, "db", b""),
    (SECURITY, "dbx", b""),
]
DRIVERS = UUID("7cb8bdc9-f8eb-4f34-aaea-3ee4af6516a1")
BOOT_MENU = UUID("eec25bdc-67f2-4d95-b1d5-f81b2039d11d")
LEAVING_FIRMWARE = [b"Exit Boot Services Invocation", b"Exit Boot Services Returned with Success"]


class Section(NamedTuple):
    data: bytes
    address: int
    size: int
    kind: int
    attributes: int


def registers(build: Build) -> dict[str, str]:
    """All but RTMR0. These are the same on every host."""
    # OVMF takes the kernel from etc/boot/kernel, whose header QEMU leaves as it is.
    kernel = Executable(build.kernel.read_bytes(), str(build.kernel)).authenticode()
    options = uefi_string(f"initrd=initrd {direct.command_line(build, 'tdx')}")
    return {
        "mrtd": _mrtd(_sections(build.firmware("tdx"))),
        "rtmr1": replay("sha384", [kernel, CALLING_BOOT_OPTION, SEPARATOR, *LEAVING_FIRMWARE]),
        "rtmr2": replay("sha384", [options, build.initrd.read_bytes()]),
        "rtmr3": replay("sha384", []),
    }


def rtmr0(build: Build, tables: HostTables) -> str:
    sections = _sections(build.firmware("tdx"))
    events = [
        _hand_off(sections, tables.memory()),
        *(section.data for section in sections if section.kind == VARIABLES),
        *tables.settings(),
        *(_variable(*variable) for variable in SECURE_BOOT_OFF),
        SEPARATOR,
        *tables.acpi(),
        tables.smbios(),
        bytes(2),  # BootOrder: only option 0
        _boot_option(),
    ]
    return replay("sha384", events)


def _sections(path: Path) -> list[Section]:
    try:
        ovmf = OVMF(str(path))
        data = ovmf.data()
        start = len(data) - int.from_bytes(ovmf.table_item(METADATA), "little")
        signature, _, version, count = struct.unpack_from("<4sIII", data, start)
        rows = list(struct.iter_unpack("<IIQQII", data[start + 16 :][: 32 * count]))
    except KeyError, RuntimeError, ValueError, struct.error:
        signature, version, rows = b"", 0, []
    sections = [Section(data[at : at + length], *rest) for at, length, *rest in rows]
    if (signature, version) != (b"TDVF", 1) or HAND_OFF not in [each.kind for each in sections]:
        raise InputError(f"{path} is not the IntelTdx build of OVMF, or is damaged")
    if firmware.without_secure_boot(data) != data:
        raise InputError(f"{path} has Secure Boot keys or other variables, and would not boot")
    return sections


def _mrtd(sections: list[Section]) -> str:
    """KVM adds a page and extends MRTD with its content before it goes on to the next."""
    digest = hashlib.sha384()
    for section in sections:
        for page in range(0, section.size, PAGE):
            if not section.attributes & ADDED_LATER:
                digest.update(_operation(b"MEM.PAGE.ADD", section.address + page))
            if section.attributes & EXTENDED:
                for chunk in range(page, page + PAGE, CHUNK):
                    digest.update(_operation(b"MR.EXTEND", section.address + chunk))
                    digest.update(section.data[chunk : chunk + CHUNK])
    return digest.hexdigest()


def _operation(name: bytes, address: int) -> bytes:
    return struct.pack("<16sQ104x", name, address)


def _hand_off(sections: list[Section], memory: list[range]) -> bytes:
    """QEMU's list of the TD's memory, cut where the firmware's own sections lie."""
    own = [
        range(section.address, section.address + section.size)
        for section in sections
        if section.kind in (HAND_OFF, SCRATCH)
    ]
    edges = sorted({edge for span in memory + own for edge in (span.start, span.stop)})
    entries = b"".join(
        _memory_entry(ACCEPTED if range(start, stop) in own else UNACCEPTED, start, stop)
        for start, stop in pairwise(edges)
        if any(start in span for span in memory)
    )
    address = next(section.address for section in sections if section.kind == HAND_OFF)
    end = address + 56 + len(entries) + 8  # past a closing entry, which is not measured
    return struct.pack("<HH4xI36xQ", 1, 56, 9, end) + entries


def _memory_entry(kind: int, start: int, stop: int) -> bytes:
    return struct.pack("<HH20xIIQQ", 3, 48, kind, 7, start, stop - start)


def _variable(vendor: UUID, name: str, value: bytes) -> bytes:
    sizes = struct.pack("<QQ", len(name), len(value))
    return vendor.bytes_le + sizes + name.encode("utf-16-le") + value


def _boot_option() -> bytes:
    """The firmware's own boot menu: active, hidden and an application."""
    path = b"\4\7\x14\0" + DRIVERS.bytes_le + b"\4\6\x14\0" + BOOT_MENU.bytes_le + b"\x7f\xff\4\0"
    return struct.pack("<IH", 0x109, len(path)) + uefi_string("BootManagerMenuApp") + path
