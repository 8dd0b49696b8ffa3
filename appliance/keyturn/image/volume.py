"""Read-only volumes: an EROFS file system, followed by its dm-verity hash tree."""

import os
import subprocess
import tarfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from keyturn.errors import KeyturnError
from keyturn.image.programs import program, run
from keyturn_attestation.claims import Document

BLOCK = 4096
ALIGNMENT = 1 << 20  # as Azure wants its disks


class Seal(Document):
    root_hash: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    blocks: int = Field(ge=2, lt=1 << 40)

    @property
    def arguments(self) -> list[str]:
        """For `veritysetup open`."""
        return [self.root_hash, *_layout(self.blocks)]


def _layout(blocks: int) -> list[str]:
    """A superblock would let the host choose a hash for which it can find collisions."""
    layout = [f"--data-blocks={blocks}", f"--hash-offset={blocks * BLOCK}"]
    return ["--no-superblock", "--hash=sha256", "--salt=-", *layout]


def write(files: dict[Path, Path], target: Path, label: str) -> Seal:
    """`files` maps names in the volume to files, folders or links.

    The same contents give the same bytes, whatever their owners, times and order.
    """
    command = [program("mkfs.erofs"), "--quiet", "--tar=f", "--sort=none", "-E^inline_data"]
    command += [f"-b{BLOCK}", "-T0", f"-U{uuid.UUID(int=0)}", f"-L{label}", str(target)]
    with (
        suppress(BrokenPipeError),  # it says why itself
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as making,
        tarfile.open(fileobj=making.stdin, mode="w|", bufsize=ALIGNMENT) as stream,
    ):
        stream.copybufsize = ALIGNMENT  # type: ignore[attr-defined]
        _add(stream, Path(), Path("/"))
        for name in sorted(files):
            _add(stream, name, files[name])
    if making.wait():
        raise KeyturnError(f"mkfs.erofs (1.8.2 or later) could not write {target}; see above")
    blocks = align(target) // BLOCK
    report = run("veritysetup", "format", target, target, *_layout(blocks))
    align(target)
    return Seal(root_hash=report.partition("Root hash:")[2].split()[0], blocks=blocks)


def is_intact(volume: Path, seal: Seal) -> bool:
    try:
        run("veritysetup", "verify", volume, volume, *seal.arguments)
    except KeyturnError:
        return False
    return True


def align(disk: Path) -> int:
    os.truncate(disk, size := -(-disk.stat().st_size // ALIGNMENT) * ALIGNMENT)
    return size


def _add(stream: tarfile.TarFile, name: Path, source: Path) -> None:
    entry, status = tarfile.TarInfo(str(name)), source.lstat()
    entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
    if source.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, str(source.readlink())
        stream.addfile(entry)
    elif source.is_dir():
        entry.type = tarfile.DIRTYPE
        stream.addfile(entry)
    else:
        entry.size = status.st_size
        with source.open("rb") as file:
            stream.addfile(entry, file)
