from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keyturn.cli.common import Json, group, progress, show
from keyturn.errors import InputError

if TYPE_CHECKING:
    from keyturn.client.policy_files import Outcome

Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="PIN|DIR", help="A model's pin, or its folder. Repeats."),
]
Operators = Annotated[
    list[str] | None,
    typer.Option("--operator", metavar="PIN", help="An operator's key, ed25519:HEX. Repeats."),
]
Identity = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A keyless signer. In a policy, {version} is the release."),
]
Issuer = Annotated[str | None, typer.Option(metavar="URL", help="That signer's issuer.")]
Repository = Annotated[
    str | None, typer.Option(metavar="URL", help="Where it ran, if it is a reusable workflow.")
]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="Or the signer's public key.")]
Bundle = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The signature, if it is not MANIFEST.sigstore.json."),
]

app = group("Write a release policy, and approve upgrades.")


@app.command()
def init(
    manifest: Annotated[Path, typer.Argument(metavar="MANIFEST", help="A release manifest.")],
    models: Models = None,
    operators: Operators = None,
    platform: Annotated[
        Literal["snp", "tdx", "azure"] | None,
        typer.Option(case_sensitive=False, help="If the release is for several."),
    ] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")] = Path("policy.toml"),
    identity: Identity = None,
    issuer: Issuer = None,
    repository: Repository = None,
    key: Key = None,
    bundle: Bundle = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Pin no image: accept the signer's later releases too."),
    ] = False,
    simulated: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Take roots from simulated-policy.toml, and the model and operator by default.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a commented policy for a release, a model and an operator."""
    from keyturn.client import manifests, policy_files

    source = manifests.Source(
        manifest, bundle, manifests.named_signers(identity, issuer, repository, key)
    )
    with progress("Reading the pins"):
        pins = policy_files.read_pins(models=models, operators=operators)
    outcome = policy_files.init(output, source, pins, platform, follow, simulated)
    _report(outcome, as_json, f"Wrote {output}.")


@app.command()
def add(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="The policy, a TOML file.")],
    manifest: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Pin this release's images.")
    ] = None,
    identity: Identity = None,
    issuer: Issuer = None,
    repository: Repository = None,
    key: Key = None,
    bundle: Bundle = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="HEX", help="An SEV-SNP launch measurement. Repeats."),
    ] = None,
    models: Models = None,
    operators: Operators = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(metavar="PIN", help="The appliance's settings, sha256:HEX. Repeats."),
    ] = None,
    minimum_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Refuse signed releases before this.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Approve an upgrade in advance. Running agents and proxies pick it up."""
    from keyturn.client import manifests, policy_files

    signers = manifests.named_signers(identity, issuer, repository, key)
    if (signers or bundle) and not manifest:
        raise InputError("--identity, --key and --bundle are for --manifest")
    if not (manifest or images or models or operators or settings or minimum_version):
        raise InputError(
            "give --manifest, --image, --model, --operator, --settings or --minimum-version"
        )
    source = manifests.Source(manifest, bundle, signers) if manifest else None
    with progress("Reading the pins"):
        pins = policy_files.read_pins(
            images=images,
            models=models,
            operators=operators,
            settings=settings,
            minimum_version=minimum_version,
        )
    outcome = policy_files.add(policy, source, pins)
    _report(
        outcome, as_json, f"Updated {policy}." if outcome.added else f"{policy} needs no change."
    )


def _report(outcome: Outcome, as_json: bool, headline: str) -> None:
    if (release := outcome.release) and not release.signature:
        warning = "the manifest was taken on trust; --key, or --identity and --issuer, verifies it"
        typer.echo(f"keyturn: {warning}", err=True)
    lines = [headline]
    if release and release.signature:
        lines.append(f"Verified: {release.signature}")
    for name, values in outcome.added.items():
        lines += [f"  {name}: {_shown(value)}" for value in values]
    lines += [f"Left to you: {note}" for note in outcome.notes]
    result = {
        "policy": str(outcome.path),
        "changed": bool(outcome.added),
        "added": outcome.added,
        "release": release.manifest.release if release else None,
        "verified": release.signature if release else None,
        "notes": outcome.notes,
    }
    show(result, as_json, "\n".join(lines))


def _shown(pin: str | dict[str, str]) -> str:
    return pin if isinstance(pin, str) else ", ".join(map(" ".join, pin.items()))
