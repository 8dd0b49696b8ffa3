"""Running the recipe, and gathering what it makes into a build's folder."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import pefile

from image.builder import debian, nvidia, python, sbom, tools
from image.builder.places import PROJECT, RECIPE, TOOLS, log
from keyturn.errors import InputError
from keyturn.files import read_json, write_json
from keyturn.image.build import Build, Description, Machine, Profile
from keyturn.image.measure import firmware
from keyturn.image.volume import Seal, align

PRODUCTS = r"keyturn\.\w+|python\.raw|\w+\.fd|(build|sbom\.cdx|release.*)\.json"
FIRMWARE: dict[Machine, str] = {
    "emulated": "usr/share/ovmf/OVMF.fd",
    "snp": "usr/share/ovmf/OVMF.amdsev.fd",
    "tdx": "usr/share/ovmf/OVMF.inteltdx.ms.fd",
}


def build(description: Description, output: Path, extra_trees: Sequence[Path] = ()) -> None:
    """`output` appears only once it is whole."""
    for path in output.iterdir() if output.exists() else []:
        if path.is_dir() or not re.fullmatch(PRODUCTS, path.name):
            raise InputError(f"{path} is no part of an image, so {output} was left as it is")
    tools.install()
    debs = debian.locked(description.profile)
    libraries = python.build()
    # Not beside the output, since apt and mkosi split paths at spaces, commas and colons.
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="keyturn-") as scratch:
        work = Path(scratch)
        made = Build(work / "image")
        debian.publish(debs, work / "debian")
        _stage_recipe(work / "recipe")
        driver = nvidia.locked() if description.profile == "h100" else None
        if lack := driver and driver.stage(work / "recipe"):
            log.warning("%s\n  building the rest, which will not be kept", lack)
        _stage_code(work / "code", libraries / "interpreter/bin/python")
        seal = read_json(libraries / "python.json", Seal)
        tools.mkosi(
            *("--directory", work / "recipe", "--profile", description.profile),
            *("--image-version", description.release, "--local-mirror", f"file://{work}/debian"),
            *("--workspace-directory", work, "--package-cache-directory", work / "packages"),
            *("--output-directory", made.folder, "--extra-tree", f"{work}/code:{python.CODE}"),
            *(f"--extra-tree={tree.resolve()}" for tree in extra_trees),
            f"--kernel-command-line=keyturn.python={','.join(seal.arguments)}",
            "build",
        )
        manifest = json.loads((made.folder / "keyturn.manifest").read_text())
        installed = {package["name"] for package in manifest["packages"]}
        for leftover in ("keyturn", "keyturn.manifest"):
            (made.folder / leftover).unlink()
        align(made.disk)
        _write_command_line(made)
        _add_firmware(made, description.profile, work / "firmware")
        if lack:
            raise InputError(lack)
        shipped = [deb for deb in debs if deb.name in installed]
        sbom.write(made.sbom, description, shipped, *([driver.component] if driver else []))
        write_json(made.description_file, description)
        _deliver([*made.folder.iterdir(), libraries / made.python.name], output)


def packages_of(profile: Profile) -> list[str]:
    asking = "--directory", RECIPE, "--profile", profile, "--json", "summary"
    (image,) = json.loads(tools.mkosi(*asking, capture=True))["Images"]
    return [*image["Packages"], *image["BuildPackages"]]


def _stage_recipe(folder: Path) -> None:
    """git keeps no modes but the executable bit, so a checkout's follow its umask."""
    shutil.copytree(RECIPE, folder, symlinks=True, ignore=shutil.ignore_patterns("builder"))
    subprocess.run(["chmod", "-R", "u=rwX,go=rX,a-s", folder], check=True)


def _stage_code(folder: Path, interpreter: Path) -> None:
    building = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder.parent]
    subprocess.run(list(map(str, building)), cwd=PROJECT, stdout=subprocess.DEVNULL, check=True)
    with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    python.compile_all(interpreter, folder, python.CODE)


def _deliver(products: list[Path], output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as scratch:
        (folder := Path(scratch, "image")).mkdir()
        for product in products:
            product.chmod(0o444)
            try:
                (folder / product.name).hardlink_to(product)
            except OSError:  # on another file system
                shutil.copy(product, folder)
        shutil.rmtree(output, ignore_errors=True)
        folder.rename(output)


def _write_command_line(made: Build) -> None:
    with pefile.PE(made.uki, fast_load=True) as uki:
        (section,) = [section for section in uki.sections if section.Name == b".cmdline"]
        made.command_line.write_bytes(section.get_data().rstrip(b"\0\n"))


def _add_firmware(made: Build, profile: Profile, folder: Path) -> None:
    if profile == "simulated":
        shutil.copyfile(TOOLS / FIRMWARE["emulated"], made.firmware("emulated"))
        return
    debian.unpack(debian.locked("firmware"), folder)
    for machine in ("snp", "tdx"):
        stock = (folder / FIRMWARE[machine]).read_bytes()
        made.firmware(machine).write_bytes(firmware.prepared(machine, stock))
