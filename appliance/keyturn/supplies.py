"""What the operator supplies besides the model: settings, and the files that they name."""

from pathlib import Path
from typing import Self

from keyturn.catalogue import Catalogue, read_catalogue
from keyturn.errors import InputError
from keyturn.files import parse_toml, read_signed_manifest, read_text
from keyturn.runtime import Runtime
from keyturn.settings import Settings, settings_digest
from keyturn_attestation.claims import Document
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import SignedManifest


class Supplies(Document):
    settings: str  # as it was typed, since the statement holds its digest
    catalogue: Catalogue
    release: SignedManifest | None

    @classmethod
    def gather(cls, config: Path) -> Self:
        text = read_text(config)
        settings = parse_toml(text, Settings, config).relative_to(config.parent.absolute())
        release = _read_release(settings.release) if settings.release else None
        catalogue = read_catalogue(settings.sharing.catalogue)
        return cls(settings=text, catalogue=catalogue, release=release)

    @property
    def digest(self) -> str:
        return settings_digest(self.settings.encode())

    def lay_out(self, runtime: Runtime) -> None:
        runtime.settings_file.write_text(self.settings, encoding="utf-8")
        runtime.catalogue_file.write_bytes(self.catalogue.model_dump_json().encode())
        if self.release:
            runtime.release_file.write_bytes(self.release.model_dump_json().encode())


def _read_release(path: Path) -> SignedManifest:
    """Anyone can fetch evidence, so the host must not be able to name just any file."""
    from keyturn_attestation.verify import bundles, release

    signed = read_signed_manifest(path)
    try:
        release.parse_unverified(signed.manifest)
        bundles.parse_unverified(signed.bundle)
    except InvalidEvidence as error:
        raise InputError(f"{path}: {error}") from None
    return signed
