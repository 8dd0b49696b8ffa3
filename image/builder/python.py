"""The volume at /opt/python: conda-forge's interpreter, since Debian's is too old, and the wheels.

It is nearly all of the image and changes only with the locks, so it is built and shipped apart.
The kernel's command line holds its root hash.
"""

import asyncio
import os
import shutil
import subprocess
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler
from rattler.package.build_string import BuildString

from image.builder.packages import REFRESH, Package, fetch, read_lock, write_lock
from image.builder.places import CACHE, LOCKS, PROJECT, UV, cached
from keyturn.errors import KeyturnError
from keyturn.files import write_json
from keyturn.image import volume

VERSION = (PROJECT / ".python-version").read_text().strip()
PREFIX = Path("/opt/python")
CODE = Path("/usr/lib/keyturn")  # in the root, since it changes with each release
SITE = f"lib/python{VERSION}/site-packages"
HASHES = PROJECT / "locks/requirements.txt"
WHEELS = LOCKS / "wheels.txt"
TARGET = ["--python-version", VERSION, "--python-platform", "x86_64-manylinux_2_36"]
CHANNEL = rattler.Channel("conda-forge")
UNWANTED = [
    *("share/doc", "share/info", "share/man", "man", "x86_64-conda-linux-gnu", "compiler_compat"),
    *(f"lib/python{VERSION}/{name}" for name in ("ensurepip", "idlelib", "test", "venv")),
]
# These, and the wheels' scripts, name folders of the machine that builds.
UV_NOTES = ["uv_cache.json", "uv_build.json", "direct_url.json"]
COMPILERS = 16


def lock() -> None:
    system = {"__glibc": "2.41", "__linux": "6.12", "__unix": "0"}
    solving = rattler.solve(
        [CHANNEL],
        [f"python {VERSION}.* *_cp{VERSION.replace('.', '')}"],
        platforms=["linux-64", "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), BuildString("0")
            )
            for name, version in system.items()
        ],
    )
    packages = [
        Package(
            one.name.normalized,
            str(one.version),
            (one.sha256 or b"").hex(),
            f"{one.subdir}/{one.file_name}",
        )
        for one in asyncio.run(solving)
    ]
    write_lock("python", packages)
    # The versions that the tests run on, whose lock also has the hashes.
    choosing = ["pip", "compile", "--no-header", "--no-annotate", "--extra", "appliance", *TARGET]
    WHEELS.unlink(missing_ok=True)
    _uv(*choosing, PROJECT / "pyproject.toml", "--constraint", HASHES, "--output-file", WHEELS)


def build() -> Path:
    """A folder with the volume `python.raw`, its seal `python.json`, and the `interpreter`."""
    code = Path(__file__), Path(volume.__file__)
    locks = LOCKS / "python.txt", LOCKS / "tools.txt", WHEELS, HASHES
    return cached(CACHE / "python", [*code, *locks], _build)


def install(target: Path, *requirements: object) -> None:
    _uv("pip", "install", "--target", target, "--no-deps", *TARGET, *requirements)
    for record in target.glob("*.dist-info/RECORD"):
        lines = record.read_text().splitlines(keepends=True)
        record.unlink()  # it may be a link to uv's cache
        for name in UV_NOTES:
            (record.parent / name).unlink(missing_ok=True)
        record.write_text("".join(filter(_is_shipped, lines)))
    shutil.rmtree(target / "bin", ignore_errors=True)
    (target / ".lock").unlink(missing_ok=True)


def compile_all(interpreter: Path, folder: Path, mounted_at: Path) -> None:
    """Bytecode can depend on what a process compiled before, so each one's share is fixed."""
    sources = sorted(str(path) for path in folder.rglob("*.py"))
    command = [interpreter, "-B", "-S", "-W", "ignore", "-m", "compileall", "-qq", "-f", "-i", "-"]
    command += ["--invalidation-mode", "unchecked-hash", "-s", folder, "-p", mounted_at]

    def compile_share(first: int) -> None:
        share = "\n".join(sources[first::COMPILERS])
        # Some wheels hold templates and samples that are no valid Python.
        subprocess.run(list(map(str, command)), input=share, text=True, env={"PYTHONHASHSEED": "0"})

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(compile_share, range(COMPILERS)))


def _build(folder: Path) -> None:
    packages = read_lock("python")
    fetch(packages, lambda package: f"{CHANNEL.base_url}{package.path}")
    tree = folder / "tree"
    for package in packages:
        _unpack(package, folder / "interpreter")
    shutil.copytree(folder / "interpreter", tree, symlinks=True)
    try:
        install(tree / SITE, "--require-hashes", "--requirement", WHEELS, "--constraint", HASHES)
    except subprocess.CalledProcessError:
        raise KeyturnError(f"cannot get the locked wheels, as uv says above; {REFRESH}") from None
    for name in UNWANTED:
        shutil.rmtree(tree / name, ignore_errors=True)
    for stale in list(tree.rglob("__pycache__")):
        shutil.rmtree(stale)
    (tree / SITE / "keyturn.pth").write_text(f"{CODE}\n")
    compile_all(folder / "interpreter/bin/python", tree, PREFIX)
    files = {path.relative_to(tree): path for path in tree.rglob("*")}
    write_json(folder / "python.json", volume.write(files, folder / "python.raw", "keyturn-python"))
    shutil.rmtree(tree)


def _unpack(package: Package, folder: Path) -> None:
    with zipfile.ZipFile(package.file) as outer:
        (payload,) = [name for name in outer.namelist() if name.startswith("pkg-")]
        with outer.open(payload) as packed, tarfile.open(fileobj=packed, mode="r|zst") as files:
            files.extractall(folder, filter="data")


def _is_shipped(line: str) -> bool:
    path = Path(line.partition(",")[0])
    return path.parts[0] != "bin" and path.name not in UV_NOTES


def _uv(*arguments: object) -> None:
    command = [UV, "--quiet", *arguments]
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=PROJECT, check=True)
