"""The changes to Debian's OVMF without which it does not boot just what was measured.

The build makes them, and the predictions refuse a firmware that lacks them. docs/releases.md lists
the ways in which the stock firmware for SEV-SNP starts a host's program.
"""

import lzma
from uuid import UUID

from keyturn.errors import InputError
from keyturn.image.build import Machine
from keyturn.image.measure import volumes

VARIABLE_STORE = UUID("aaf32c78-947b-439a-a180-2e144ec37792").bytes_le
STORE_START, STORE_HEADER = 0x48, 28

# What a direct boot on SEV-SNP needs. Nothing here reads a disk or a key, or shows a menu.
KEPT = {
    *("DxeCore", "PcdDxe", "RuntimeDxe", "DevicePathDxe", "HiiDatabase", "SecurityStubDxe"),
    *("ReportStatusCodeRouterRuntimeDxe", "StatusCodeHandlerRuntimeDxe"),
    *("CpuDxe", "CpuIo2Dxe", "AmdSevDxe", "IoMmuDxe", "RngDxe", "ResetSystemRuntimeDxe"),
    *("LocalApicTimerDxe", "Metronome", "PcRtc", "WatchdogTimer"),
    *("CapsuleRuntimeDxe", "MonotonicCounterRuntimeDxe"),  # the core does not go on without them
    *("EmuVariableFvbRuntimeDxe", "FaultTolerantWriteDxe", "VariableRuntimeDxe"),
    *("PciHostBridgeDxe", "PciBusDxe", "PciHotPlugInitDxe", "IncompatiblePciDeviceSupportDxe"),
    *("SioBusDxe", "PciSioSerialDxe", "TerminalDxe", "ConPlatformDxe", "ConSplitterDxe"),
    *("AcpiTableDxe", "QemuFwCfgAcpiPlatform", "S3SaveStateDxe", "SmbiosDxe", "SmbiosPlatformDxe"),
    *("BdsDxe", "QemuKernelLoaderFsDxe"),
}
# Bytes of Debian's 2026.08+ds-2, and what replaces them.
PATCHES = {
    # QemuKernelFetchNamedBlobs names each of the host's files "kernel", so each must have the
    # kernel's hash: the `lea` of the format L"%a" takes L"kernel", 30 bytes before it.
    "QemuKernelLoaderFsDxe": ("4889cf 488d0d 9f0e0000", "4889cf 488d0d 810e0000"),
    # FvbInitialize never copies the variable store from the ROM's address, which by then is
    # memory shared with the host: its `jne` becomes `jmp`.
    "EmuVariableFvbRuntimeDxe": ("4885c0 7515 41b800400800", "4885c0 eb15 41b800400800"),
    # Option ROMs are offered under a GUID that nothing asks for, and not under LoadFile2's.
    "PciBusDxe": ("c1c00640b3fc3e40996d4a6c8724e06d", b"no option ROMs..".hex()),
}


def prepared(machine: Machine, firmware: bytes) -> bytes:
    change = {"snp": confined, "tdx": without_secure_boot}.get(machine)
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


def confined(firmware: bytes) -> bytes:
    """For SEV-SNP, whose launch digest shows nothing that the firmware starts later.

    A firmware that is confined already comes back as it is.
    """
    try:
        found = volumes.unpacked(firmware)
        wanted = volumes.with_drivers(found, _confined_driver)
        return firmware if found == wanted else volumes.repacked(firmware, wanted)
    except ValueError, lzma.LZMAError:
        raise InputError("the SEV-SNP firmware is not OVMF, or is damaged") from None


def _confined_driver(name: str, file: bytes) -> bytes | None:
    if name not in PATCHES:
        return file if name in KEPT else None
    stock, patched = map(bytes.fromhex, PATCHES[name])
    if file.count(stock) + file.count(patched) != 1:
        raise InputError(f"the SEV-SNP firmware's {name} is not the one that keyturn can confine")
    return file.replace(stock, patched)
