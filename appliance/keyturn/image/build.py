"""The folder that `make image` writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from keyturn.errors import InputError
from keyturn.files import read_json
from keyturn_attestation.claims import Document, Version

Profile = Literal["h100", "simulated"]
Machine = Literal["snp", "tdx", "emulated"]


class Description(Document):
    format: Literal["keyturn-build"] = "keyturn-build"
    version: Literal[1] = 1
    release: Version
    profile: Profile


@dataclass(frozen=True)
class Build:
    folder: Path

    @property
    def description_file(self) -> Path:
        return self.folder / "build.json"

    @property
    def disk(self) -> Path:
        """The root, and for machines that boot from a disk, the unified kernel image."""
        return self.folder / "keyturn.raw"

    @property
    def python(self) -> Path:
        """The interpreter and its libraries, whose root hash is on the kernel's command line."""
        return self.folder / "python.raw"

    @property
    def sbom(self) -> Path:
        return self.folder / "sbom.cdx.json"

    @property
    def uki(self) -> Path:
        return self.folder / "keyturn.efi"

    # The unified kernel image's parts, which bare SEV-SNP and TDX boot directly.

    @property
    def kernel(self) -> Path:
        return self.folder / "keyturn.vmlinuz"

    @property
    def initrd(self) -> Path:
        return self.folder / "keyturn.initrd"

    @property
    def command_line(self) -> Path:
        return self.folder / "keyturn.cmdline"

    def firmware(self, machine: Machine) -> Path:
        return self.folder / f"{machine}.fd"

    def description(self) -> Description:
        if not self.description_file.exists():
            raise InputError(f"{self.folder} has no build.json; `make image` writes such a folder")
        return read_json(self.description_file, Description)
