"""Where the build reads and writes."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
RECIPE = PROJECT / "image"
LOCKS = PROJECT / "locks/image"
UV = PROJECT / ".tools/bin/uv"
BUILD = PROJECT / "build"
CACHE = BUILD / "cache"
TOOLS = BUILD / "tools"
BIN = BUILD / "bin"

log = logging.getLogger("keyturn")


def cached(folder: Path, inputs: Iterable[Path], make: Callable[[Path], None]) -> Path:
    """Has `make` fill the folder, unless it has done so from these very inputs."""
    folder = folder.resolve()
    stamp = folder / ".inputs"
    wanted = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}\n" for path in inputs)
    if not stamp.exists() or stamp.read_text() != wanted:
        log.info("making %s", folder)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(wanted)
    return folder
