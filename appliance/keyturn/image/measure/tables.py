"""What a TDX host tells the firmware about the machine, as copied out of a running guest."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keyturn.errors import InputError
from keyturn.files import read_bytes

RAM, ALLOCATE = 1, 1
BOOT_MENU_OFF = bytes(2)

# The firmware blanks the parts of SMBIOS that differ between machines of one make.
# By type of structure: the offsets of strings' numbers, and those of other bytes.
BLANK_STRINGS = {
    1: [7],
    2: [7, 10],
    3: [7, 8],
    4: [32, 33, 34],
    17: [24, 25, 26],
    22: [7],
    39: [8, 9, 10],
}
BLANK_BYTES = {
    1: [*range(8, 25)],
    4: [17, 22, 23, 35, 36, 37, *range(42, 48)],
    22: [*range(16, 20)],
    23: [5, 6],
    27: [12, 13],
}
BLANK_TYPES = {11, 15, 18, 31, 33, *range(128, 256)}
LAST_TYPE, HEADER = 127, 4


@dataclass(frozen=True)
class HostTables:
    """Entries of /sys/firmware/qemu_fw_cfg/by_name, and /sys/firmware/dmi/tables/DMI."""

    folder: Path

    def memory(self) -> list[range]:
        entries = self._records("etc/e820", "<QQI")
        return [range(start, start + size) for start, size, kind in entries if kind == RAM]

    def memory_gib(self) -> int:
        return sum(span.stop - span.start for span in self.memory()) >> 30

    def settings(self) -> list[bytes]:
        """Those that `keyturn image boot` gives. The firmware would measure a few more."""
        return [BOOT_MENU_OFF, self._file("opt/ovmf/X-PciMmio64Mb"), self._file("bootorder")]

    def acpi(self) -> list[bytes]:
        """The script that links the tables, and then each file that it loads."""
        names = [
            name.rstrip(b"\0").decode(errors="replace")
            for command, name in self._records("etc/table-loader", "<I56s68x")
            if command == ALLOCATE
        ]
        if "etc/acpi/tables" not in names or any("\0" in name or ".." in name for name in names):
            raise self._damaged("etc/table-loader")
        return [self._file(name) for name in ["etc/table-loader", *names]]

    def smbios(self) -> bytes:
        rest, structures = read_bytes(self.folder / "DMI"), []
        while len(rest) > HEADER and (end := rest.find(b"\0\0", rest[1])) >= HEADER:
            structures.append(_blanked(rest[: end + 2]))
            if rest[0] == LAST_TYPE:
                return b"".join(structures)
            rest = rest[end + 2 :]
        raise self._damaged("DMI")

    def _file(self, name: str) -> bytes:
        entry = self.folder.joinpath(*name.split("/"))
        data = read_bytes(entry / "raw")
        if read_bytes(entry / "size").strip() != b"%d" % len(data):
            raise self._damaged(name)
        return data

    def _records(self, name: str, layout: str) -> list[tuple[Any, ...]]:
        try:
            return list(struct.iter_unpack(layout, self._file(name)))
        except struct.error:
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.folder / name} is cut short or damaged; copy it again")


def _blanked(structure: bytes) -> bytes:
    kind, length = structure[:2]
    if kind in BLANK_TYPES:
        return structure[:HEADER].ljust(len(structure), b"\0")
    fields, strings = structure[:length], structure[length:].split(b"\0")
    numbers = {fields[offset] for offset in BLANK_STRINGS.get(kind, []) if offset < length}
    offsets = BLANK_STRINGS.get(kind, []) + BLANK_BYTES.get(kind, [])
    return bytes(
        0 if offset in offsets else byte for offset, byte in enumerate(fields)
    ) + b"\0".join(
        b" " * len(text) if number in numbers else text for number, text in enumerate(strings, 1)
    )
