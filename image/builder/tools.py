"""The tools that build and boot the image, unpacked into a folder and not installed."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from image.builder import debian
from image.builder.places import BIN, LOCKS, TOOLS, cached

PACKAGES = [
    *("mkosi", "apt", "busybox-static", "cpio", "kmod", "mawk", "systemd", "systemd-ukify", "zstd"),
    *("cryptsetup-bin", "dosfstools", "e2fsprogs", "erofs-utils", "mtools", "systemd-repart"),
    *("ovmf", "qemu-system-x86", "swtpm"),
]
# What `keyturn image` and the tests look for on the PATH.
PROGRAMS = {
    "mkfs.erofs": "usr/bin/mkfs.erofs",
    "mkfs.ext4": "usr/sbin/mkfs.ext4",
    "qemu-system-x86_64": "usr/bin/qemu-system-x86_64",
    "swtpm": "usr/bin/swtpm",
    "systemd-analyze": "usr/bin/systemd-analyze",
    "veritysetup": "usr/sbin/veritysetup",
}
LIBRARIES = "usr/lib/x86_64-linux-gnu"


def install() -> None:
    tools = cached(TOOLS, [LOCKS / "tools.txt", Path(__file__)], _unpack)
    BIN.mkdir(exist_ok=True)
    for name, path in PROGRAMS.items():
        _write_wrapper(BIN / name, tools, path)
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def mkosi(*arguments: object, capture: bool = False) -> str:
    """With none of this machine's environment, from which mkosi would take settings."""
    tools = TOOLS.resolve()
    command = [sys.executable, "-B", "-Wignore", "-m", "mkosi", "--tools-tree", tools]
    return subprocess.run(
        [*map(str, [*command, *arguments])],
        env={"PYTHONPATH": str(tools / "mkosi"), "PATH": os.defpath, "LANG": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if capture else sys.stderr,
        text=True,
        check=True,
    ).stdout


def _unpack(tools: Path) -> None:
    debian.unpack(debian.locked("tools"), tools)
    (tools / "usr/bin/awk").symlink_to("mawk")
    (tools / "mkosi").mkdir()  # so that this Python imports nothing else of Debian's
    (tools / "mkosi/mkosi").symlink_to("../usr/lib/python3/dist-packages/mkosi")


def _write_wrapper(script: Path, tools: Path, program: str) -> None:
    libraries = tools / LIBRARIES
    search = ":".join(str(libraries / name) for name in ("", "swtpm", "systemd"))
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", search, tools / program]
    if script.name.startswith("qemu"):
        command += ["-L", tools / "usr/share/qemu", "-L", tools / "usr/share/seabios"]
    settings = {"QEMU_MODULE_DIR": libraries / "qemu", "MKE2FS_CONFIG": tools / "etc/mke2fs.conf"}
    words = ["env", *(f"{name}={value}" for name, value in settings.items()), *map(str, command)]
    text = f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'
    if not script.exists() or script.read_text() != text:  # it may be in use
        script.write_text(text)
        script.chmod(0o755)
