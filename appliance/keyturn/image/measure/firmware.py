"""Two changes to Debian's OVMF, without which it does not boot just what was measured.

The build makes them, and the predictions refuse a firmware that lacks them.
"""

import lzma
import struct
from uuid import UUID

from keyturn.errors import InputError
from keyturn.image.build import Machine

VARIABLE_STORE = UUID("aaf32c78-947b-439a-a180-2e144ec37792").bytes_le
STORE_START, STORE_HEADER = 0x48, 28
LZMA_SECTION = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le
FILE_HEADER = SECTION_HEADER = 24
FILE_PATH = b"\x04\x04\x12\x00"  # how the loader's device path for a file begins
SHIM = FILE_PATH + "shim\0".encode("utf-16-le")
# The host names its files in single bytes, so it can give none this name.
NO_FILE = FILE_PATH + "sh\u012dm\0".encode("utf-16-le")


def prepared(machine: Machine, firmware: bytes) -> bytes:
    change = {"snp": without_shim, "tdx": without_secure_boot}.get(machine)
    return change(firmware) if change else firmware


def without_secure_boot(firmware: bytes) -> bytes:
    """For TDX. Microsoft's keys, which Debian enrols, refuse a kernel that is booted directly.

    RTMR1 vouches for the kernel instead.
    """
    if not firmware.startswith(VARIABLE_STORE, STORE_START):
        raise InputError("the TDX firmware does not begin with OVMF's variable store")
    size = int.from_bytes(firmware[STORE_START + len(VARIABLE_STORE) :][:4], "little")
    start, end = STORE_START + STORE_HEADER, STORE_START + size
    return firmware[:start] + b"\xff" * (end - start) + firmware[end:]


def starts_shim(firmware: bytes) -> bool:
    return SHIM in _drivers(firmware)


def without_shim(firmware: bytes) -> bytes:
    """For SEV-SNP. OVMF starts a host's `-shim` ahead of the kernel, and checks no hash of it."""
    drivers = _drivers(firmware)
    if drivers.count(SHIM) != 1:
        raise InputError("the SEV-SNP firmware does not look for a shim in the one known way")
    stream = lzma.compress(drivers.replace(SHIM, NO_FILE), lzma.FORMAT_ALONE)
    stream = stream[:5] + struct.pack("<Q", len(drivers)) + stream[13:]  # OVMF needs the size
    return _with_drivers(firmware, stream)


def _drivers(firmware: bytes) -> bytes:
    """They lie compressed in the one section of one file."""
    try:
        stream = firmware[_section(firmware) + SECTION_HEADER :]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(stream)
    except ValueError, lzma.LZMAError:
        raise InputError("the SEV-SNP firmware is not OVMF, or is damaged") from None


def _with_drivers(firmware: bytes, stream: bytes) -> bytes:
    section = _section(firmware)
    file = section - FILE_HEADER
    old_end = section + int.from_bytes(firmware[section : section + 3], "little")
    end = section + SECTION_HEADER + len(stream)
    if firmware[old_end:end].strip(b"\xff"):
        raise InputError("the SEV-SNP firmware has no room for its changed drivers")
    changed = bytearray(firmware)
    changed[section + SECTION_HEADER : max(end, old_end)] = stream + b"\xff" * (old_end - end)
    changed[section : section + 3] = (end - section).to_bytes(3, "little")
    changed[file + 20 : file + 23] = (end - file).to_bytes(3, "little")
    # A byte of the file's header keeps the header's sum as it was.
    growth = sum(changed[file:section]) - sum(firmware[file:section])
    changed[file + 16] = (changed[file + 16] - growth) % 256
    return bytes(changed)


def _section(firmware: bytes) -> int:
    return firmware.index(LZMA_SECTION) - 4
