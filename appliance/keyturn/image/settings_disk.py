"""The settings disk: a label, then one JSON document. The image reads it with this module."""

import os
import sys
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from keyturn.errors import InputError, KeyturnError, explain
from keyturn.files import parse_toml, write_chunks
from keyturn.image.volume import ALIGNMENT, Seal
from keyturn.runtime import Runtime
from keyturn.settings import Settings
from keyturn.supplies import Supplies
from keyturn_attestation.claims import Document

LABEL = b"keyturn-settings".ljust(4096, b"\0")
MAX_BYTES = 32 << 20


class SettingsDisk(Document):
    version: Literal[1] = 1
    supplies: Supplies
    model: Seal
    simulator: str | None = None  # as JSON, which only the simulated image's attester reads


def write(path: Path, disk: SettingsDisk) -> None:
    content = LABEL + disk.model_dump_json().encode()
    if len(content) > MAX_BYTES:
        raise InputError(f"the settings and what they name are larger than {MAX_BYTES >> 20} MiB")
    write_chunks(path, [content, bytes(-len(content) % ALIGNMENT)], replace=True)


def read(path: Path) -> SettingsDisk:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES)
    try:
        return SettingsDisk.model_validate_json(content[len(LABEL) :].partition(b"\0")[0])
    except ValidationError as error:
        raise InputError(f"{explain(error)}; `keyturn image pack` writes this disk") from None


def settings_of(supplies: Supplies, origin: Path) -> Settings:
    """Its other paths are the operator's, for packing. The image follows none of them."""
    settings = parse_toml(supplies.settings, Settings, origin)
    for table in ("parking", "collateral"):
        if getattr(settings, table).folder:
            raise InputError(f"{origin}: {table}.folder cannot be set for the image")
    return settings


def lay_out(device: Path, runtime: Runtime) -> None:
    disk = read(device)
    settings_of(disk.supplies, Path(runtime.settings_file.name))
    disk.supplies.lay_out(runtime)
    (runtime.folder / "model.verity").write_text(" ".join(disk.model.arguments))
    if disk.simulator:
        runtime.simulator_file.write_text(disk.simulator, encoding="utf-8")


if __name__ == "__main__":
    os.umask(0o022)  # for the other users
    try:
        lay_out(Path(sys.argv[1]), Runtime(Path(sys.argv[2])))
    except (KeyturnError, OSError) as error:
        sys.exit(f"the settings disk: {error}")
