"""NVIDIA's driver, whose installer the person who builds has to supply."""

import hashlib
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

from image.builder import sbom
from image.builder.places import BUILD, LOCKS

SUPPLIED = BUILD / "supplied"
STAGED = "nvidia/installer.run"  # where the h100 profile's build script looks


@dataclass(frozen=True)
class Driver:
    version: str
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def component(self) -> sbom.Component:
        return sbom.component("generic", "nvidia-driver", self.version, [self.sha256])

    def stage(self, recipe: Path) -> str | None:
        """Puts the locked installer in the recipe, or else says what to do about it."""
        source, staged = SUPPLIED / self.name, recipe / STAGED
        if not source.is_file():
            return self._asking("it is missing")
        staged.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, staged)
        with staged.open("rb") as file:  # the copy, since that is what will run
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != self.sha256:
            staged.unlink()
            return self._asking(f"the one supplied has the SHA-256 {found}")
        return None

    def _asking(self, fault: str) -> str:
        return (
            f"the h100 image needs NVIDIA's driver {self.name}, and {fault}\n"
            f"  download it from {self.url}\n"
            f"  its SHA-256 must be {self.sha256}\n"
            f"  put it in {SUPPLIED}, and build again"
        )


def locked() -> Driver:
    return Driver(**tomllib.loads((LOCKS / "nvidia.toml").read_text()))
