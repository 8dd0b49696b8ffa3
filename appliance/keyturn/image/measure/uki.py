"""The PCRs of a machine whose firmware starts the unified kernel image from its disk."""

import re

from keyturn.errors import InputError
from keyturn.image.build import Build
from keyturn.image.measure.events import CALLING_BOOT_OPTION, SEPARATOR, replay, uefi_string
from keyturn.image.measure.executable import Executable

# From 258 on, the stub starts the kernel itself, and the firmware no longer measures that.
STUB = b"systemd-stub 257"
# In the order of measuring.
MEASURED = (
    *(".linux", ".osrel", ".cmdline", ".initrd", ".ucode"),
    *(".splash", ".dtb", ".uname", ".sbat", ".pcrpkey"),
)
# With these, what the stub measures depends on the machine or on a choice made at boot.
UNPREDICTABLE = (".profile", ".dtbauto", ".hwids")
# The stub hands these to the kernel as files in /.extra, each in an archive of its own.
EXTRA_FILES = {
    ".pcrsig": b"tpm2-pcr-signature.json",
    ".pcrpkey": b"tpm2-pcr-public-key.pem",
    ".osrel": b"os-release",
}


def pcrs(build: Build) -> dict[str, str]:
    """The SHA-256 bank, as a policy pins it."""
    uki = Executable(build.uki.read_bytes(), str(build.uki))
    sections = {name: data for name, data in uki.sections().items() if data}
    _require_predictable(sections, build)
    kernel = Executable(sections[".linux"], f"the kernel in {build.uki}")
    events: dict[int, list[bytes]] = {
        2: [SEPARATOR],  # no option ROM or other driver from the host
        4: [CALLING_BOOT_OPTION, SEPARATOR, uki.authenticode(), kernel.authenticode()],
        9: [_load_options(sections[".cmdline"]), _initrd(sections)],
        11: [
            event
            for name in MEASURED
            if name in sections
            for event in (f"{name}\0".encode(), sections[name])
        ],
        12: [],  # no added kernel argument, credential or add-on
        13: [],  # no system extension
    }
    return {f"pcr{number}": replay("sha256", log) for number, log in events.items()}


def _require_predictable(sections: dict[str, bytes], build: Build) -> None:
    if missing := [name for name in (".linux", ".cmdline", ".initrd") if name not in sections]:
        raise InputError(f"{build.uki} is no unified kernel image: it has no {missing[0]} section")
    if not re.search(STUB + rb"\b", sections.get(".sdmagic", b"")):
        raise InputError(f"{build.uki} does not use {STUB.decode()}; others measure differently")
    if found := [name for name in UNPREDICTABLE if name in sections]:
        raise InputError(f"{build.uki} has a {found[0]} section, so its PCRs cannot be predicted")


def _load_options(command_line: bytes) -> bytes:
    """The stub turns control characters into spaces, and trims both ends."""
    text = command_line.partition(b"\0")[0].decode(errors="replace")
    return uefi_string(re.sub(r"[\x01-\x1f\x7f]", " ", text).strip(" "))


def _initrd(sections: dict[str, bytes]) -> bytes:
    parts = [sections[name] for name in (".ucode", ".initrd") if name in sections]
    parts += [
        _extra(file, sections[name]) for name, file in EXTRA_FILES.items() if name in sections
    ]
    return parts[0] if len(parts) == 1 else b"".join(map(_padded, parts))


def _extra(name: bytes, content: bytes) -> bytes:
    """The stub's cpio archive, byte for byte: it writes only the trailer's digits in capitals."""
    folder = _cpio_entry(1, 0o040555, b".extra")
    file = _cpio_entry(2, 0o100444, b".extra/" + name, content)
    return folder + file + _cpio_entry(0, 0, b"TRAILER!!!").upper()


def _cpio_entry(inode: int, mode: int, path: bytes, content: bytes = b"") -> bytes:
    fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path) + 1, 0)
    header = b"070701" + b"".join(b"%08x" % field for field in fields)
    return _padded(header + path + b"\0") + _padded(content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
