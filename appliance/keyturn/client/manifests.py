"""Release manifests on disk, and the signers that a command line names."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from keyturn.errors import InputError, KeyturnError, problems
from keyturn.files import read_json, read_signed_manifest, read_text
from keyturn_attestation.claims import Identity, Manifest, Signers
from keyturn_attestation.verify import release

NAME_A_SIGNER = "name the signer with --key, or with both --identity and --issuer"


@dataclass(frozen=True)
class Release:
    manifest: Manifest
    signature: str | None  # who signed, or None if it was taken on trust


@dataclass(frozen=True)
class Source:
    manifest: Path
    bundle: Path | None
    signers: Signers | None

    def read(self, also: Signers | None = None) -> Release:
        """A signer on the command line adds a condition, and cannot replace the policy's."""
        found = Release(read_json(self.manifest, Manifest), None)
        if not (required := [signers for signers in (also, self.signers) if signers]):
            if self.bundle:
                raise InputError("--bundle needs a signer: --key, or --identity and --issuer")
            return found
        signed = read_signed_manifest(self.manifest, self.bundle)
        for signers in required:
            (check,), manifest = release.verify(signed, signers)
            if manifest is None:
                raise KeyturnError(f"{self.manifest} was refused: {check.detail}")
            found = Release(manifest, check.detail)
        return found


def named_signers(
    identity: str | None, issuer: str | None, repository: str | None, key: Path | None
) -> Signers | None:
    typed = {"name": identity, "issuer": issuer, "repository": repository}
    keyless = {field: text.strip() for field, text in typed.items() if text is not None}
    if not (keyless or key):
        return None
    if key and keyless:
        raise InputError(NAME_A_SIGNER)
    try:
        return Signers(keys=[read_text(key)]) if key else Signers(identities=[Identity(**keyless)])
    except ValidationError as error:
        raise InputError(f"{key} {problems(error)[0][1]}" if key else NAME_A_SIGNER) from None
