"""The commands that predict a build's measurements, and sign them as a release."""

import json
import os
import sys
from dataclasses import asdict
from itertools import product, starmap
from pathlib import Path
from typing import Annotated

import typer

from keyturn.cli.common import Json, show
from keyturn.errors import InputError
from keyturn.image.shape import Shape

PASSPHRASE = "KEYTURN_RELEASE_PASSPHRASE"
TABLES = "The tables of a TDX machine, copied out of a guest on it."

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder from `make image`.")]


def attach(app: typer.Typer) -> None:
    for command in (measure, release):
        app.command()(command)


def measure(
    folder: Folder,
    cpus: Annotated[int, typer.Option(metavar="N", min=1, help="For SEV-SNP.")] = Shape.cpus,
    cpu_type: Annotated[
        str, typer.Option(metavar="NAME", help="For SEV-SNP, as QEMU names it.")
    ] = Shape.cpu_type,
    memory_gib: Annotated[
        int, typer.Option(metavar="N", min=1, help="For TDX.")
    ] = Shape.memory_gib,
    tdx_tables: Annotated[Path | None, typer.Option(metavar="DIR", help=TABLES)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The output is JSON anyway.")] = False,
) -> None:
    """Print the measurements that a build will show, as JSON."""
    from keyturn.image.build import Build
    from keyturn.image.measure import NO_TABLES, HostTables, images, tdx

    build, shape = Build(folder), Shape(cpus, cpu_type, memory_gib)
    description = build.description()
    result = {
        "release": description.release,
        "profile": description.profile,
        "shape": asdict(shape),
        "images": images(build, shape, HostTables(tdx_tables) if tdx_tables else None),
    }
    if description.profile != "simulated" and not tdx_tables:
        result["incomplete"] = {"tdx": tdx.registers(build)}
        typer.echo(f"keyturn: {NO_TABLES}", err=True)
    typer.echo(json.dumps(result, indent=2))


def release(
    folder: Folder,
    key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help=f"Sign offline with this PEM key; its passphrase is {PASSPHRASE}, or asked for. "
            "Default: sign keyless, in Sigstore's public log.",
        ),
    ] = None,
    cpus: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, help=f"For SEV-SNP. Repeats. Default: {Shape.cpus}."),
    ] = None,
    cpu_type: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"For SEV-SNP. Repeats. Default: {Shape.cpu_type}."),
    ] = None,
    tdx_tables: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help=f"{TABLES} Repeats.")
    ] = None,
    simulated: Annotated[
        bool, typer.Option("--simulated", help="Release a simulated build. Use a test key.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a build's release manifest, and sign it."""
    from keyturn.files import bundle_beside
    from keyturn.image import release as releasing
    from keyturn.image.build import Build
    from keyturn.image.measure import NO_TABLES, HostTables
    from keyturn_attestation import signing
    from keyturn_attestation.claims import platform_of
    from keyturn_attestation.verify.bundles import key_hint

    build = Build(folder)
    shapes = list(starmap(Shape, product(cpus or [Shape.cpus], cpu_type or [Shape.cpu_type])))
    manifest = releasing.manifest(build, shapes, map(HostTables, tdx_tables or []), simulated)
    if key:
        private = releasing.read_key(key, _passphrase)
        signed, signer = signing.sign(manifest, private), {"key": key_hint(private.public_key())}
    else:
        signed, identity = releasing.sign_keyless(manifest)
        signer = identity.model_dump(exclude_none=True)
    path = releasing.write(build, signed)
    if not (simulated or tdx_tables):
        typer.echo(f"keyturn: {NO_TABLES}", err=True)
    result = {
        "release": manifest.release,
        "manifest": str(path),
        "bundle": str(bundle_beside(path)),
        "images": manifest.images,
        "signer": signer,
    }
    platforms = ", ".join(dict.fromkeys(map(platform_of, manifest.images)))
    lines = [f"Wrote {path} and its signature: release {manifest.release}, for {platforms}."]
    lines += [f"  signer's {field}: {value}" for field, value in signer.items()]
    show(result, as_json, "\n".join(lines))


def _passphrase() -> str:
    if given := os.environ.get(PASSPHRASE):
        return given
    if not sys.stdin.isatty():
        raise InputError(f"the key has a passphrase; put it in {PASSPHRASE}")
    return str(typer.prompt("The key's passphrase", hide_input=True, err=True))
