"""What QEMU hands to the firmware when it boots a kernel directly."""

from keyturn.errors import InputError
from keyturn.files import read_bytes
from keyturn.image.build import Build


def command_line(build: Build) -> str:
    text = read_bytes(build.command_line).decode("latin-1")
    if not (text and text.isascii() and text.isprintable()):
        raise InputError(f"{build.command_line} should be printable ASCII, with no line ending")
    return text
