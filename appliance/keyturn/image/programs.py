"""The programs that handle disks and machines."""

import os
import shutil
import subprocess

from keyturn.errors import KeyturnError

PACKAGES = {
    "mkfs.erofs": "erofs-utils",
    "mkfs.ext4": "e2fsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
    "veritysetup": "cryptsetup-bin",
}


def program(name: str) -> str:
    # Debian keeps sbin off an ordinary user's PATH.
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return found
    raise KeyturnError(
        f"{name} is not on the PATH: add the folder build/bin that `make image` writes, "
        f"or install {PACKAGES.get(name, name)}"
    )


def run(name: str, *arguments: object) -> str:
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if done.returncode:
        raise KeyturnError(f"{name} failed: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout
