"""Reading and rewriting the drivers in OVMF, which lie in a compressed firmware volume."""

import lzma
import struct
from collections.abc import Callable, Iterator
from uuid import UUID

LZMA_SECTION = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le
VOLUME_HEADER, FILE_HEADER, SECTION_HEADER, LZMA_HEADER = 72, 24, 4, 24
CHECKSUM, KIND, SIZE = 16, 18, 20  # in a file's header
DATA, PADDING = 0x02, 0xF0  # the kinds of file that hold no program
NAME, VOLUME = 0x15, 0x17  # kinds of section
ERASED = b"\xff"

type Change = Callable[[str, bytes], bytes | None]


def unpacked(firmware: bytes) -> bytes:
    stream = firmware[_packed_section(firmware) + LZMA_HEADER :]
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(stream)


def repacked(firmware: bytes, volumes: bytes) -> bytes:
    stream = lzma.compress(volumes, lzma.FORMAT_ALONE)
    stream = stream[:5] + struct.pack("<Q", len(volumes)) + stream[13:]  # OVMF needs the size
    section = _packed_section(firmware)
    file = section - FILE_HEADER
    old_end, end = section + _size(firmware, section), section + LZMA_HEADER + len(stream)
    if firmware[old_end:end].strip(ERASED):
        raise ValueError("no room for the changed drivers")
    changed = bytearray(firmware)
    changed[section + LZMA_HEADER : max(end, old_end)] = stream + ERASED * (old_end - end)
    changed[section : section + 3] = (end - section).to_bytes(3, "little")
    changed[file:section] = _header(firmware[file:section], firmware[file + KIND], end - file)
    return bytes(changed)


def with_drivers(volumes: bytes, change: Change) -> bytes:
    """`change` gets each driver's name and file, and returns as many bytes, or None to erase it."""
    _, volume = (at for at, _ in _sections(volumes, 0) if volumes[at + 3] == VOLUME)  # PEI, DXE
    changed = bytearray(volumes)
    for start, end in _parts(volumes, volume + SECTION_HEADER + VOLUME_HEADER, SIZE, 8):
        file = volumes[start:end]
        if file[KIND] not in (DATA, PADDING):
            erased = _header(file, PADDING, len(file)).ljust(len(file), ERASED)
            changed[start:end] = change(_name(file), file) or erased
    return bytes(changed)


def _name(file: bytes) -> str:
    for start, end in _sections(file, FILE_HEADER):
        if file[start + 3] == NAME:
            return file[start + SECTION_HEADER : end].decode("utf-16-le").rstrip("\0")
    return ""


def _header(file: bytes, kind: int, size: int) -> bytes:
    header = bytearray(file[:FILE_HEADER])
    header[KIND], header[SIZE : SIZE + 3] = kind, size.to_bytes(3, "little")
    header[CHECKSUM] = (header[CHECKSUM] + sum(file[:FILE_HEADER]) - sum(header)) % 256
    return bytes(header)


def _sections(data: bytes, start: int) -> Iterator[tuple[int, int]]:
    return _parts(data, start, 0, 4)


def _parts(data: bytes, start: int, size_at: int, alignment: int) -> Iterator[tuple[int, int]]:
    """Where each of a row of files or sections starts and ends."""
    while data[start : start + FILE_HEADER].strip(ERASED):
        size = _size(data, start + size_at)
        if not size_at + 4 <= size <= len(data) - start:
            raise ValueError("a file or section has an impossible size")
        yield start, start + size
        start += size + -size % alignment


def _size(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 3], "little")


def _packed_section(firmware: bytes) -> int:
    return firmware.index(LZMA_SECTION) - SECTION_HEADER
