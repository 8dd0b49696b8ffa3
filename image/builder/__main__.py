import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, get_args

import typer

from image.builder import assembly, debian, python, tools
from image.builder.packages import write_lock
from image.builder.places import BUILD, log
from keyturn import logs
from keyturn.cli.common import group
from keyturn.errors import KeyturnError
from keyturn.image.build import Description, Profile

app = group("Build the VM image, or refresh its locks.")


@app.command()
def build(
    profile: Profile = "simulated",
    output: Path = BUILD / "image",
    release: Annotated[str, typer.Option(help="Default: keyturn's version.")] = "",
    extra_tree: Annotated[list[Path] | None, typer.Option(help="More files for the root.")] = None,
) -> None:
    """Build from the locks."""
    description = Description(release=release or version("keyturn"), profile=profile)
    assembly.build(description, output, extra_tree or [])
    log.info("built the %s image in %s", profile, output)


@app.command()
def prepare() -> None:
    """Make what builds share, so that several can then run at once."""
    tools.install()
    python.build()
    for name in (*get_args(Profile), "firmware"):
        debian.locked(name)


@app.command()
def lock() -> None:
    """Lock today's versions."""
    with debian.archive(debian.STABLE) as stable:
        write_lock("tools", stable.with_dependencies(tools.PACKAGES))
        tools.install()
        for profile in get_args(Profile):
            write_lock(profile, stable.with_dependencies(assembly.packages_of(profile)))
    with debian.archive(debian.TESTING) as testing:
        write_lock("firmware", testing.alone(["ovmf-amdsev", "ovmf-inteltdx"]))
    python.lock()


os.umask(0o022)
logs.start("image")
try:
    app(prog_name="python -m image.builder")
except (KeyturnError, OSError) as error:
    sys.exit(f"image: {error}")
except subprocess.CalledProcessError:
    sys.exit("image: a step of the build failed, for the reason above")
