import hashlib
import json
import os
import shutil
import subprocess
import time

import pytest

from image.builder.places import CACHE, PROJECT
from tests.support.machine import build_image

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]


def digests(build):
    def digest(path):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {path.name: digest(path) for path in build.folder.iterdir()}


def test_a_later_build_elsewhere_is_the_same(built, builds):
    """It shares only downloads with the first, and has other file times, umask and time zone."""
    project = builds / "another checkout"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=PROJECT, text=True).splitlines():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, project / name, follow_symlinks=False)
    subprocess.run(["chmod", "-R", "go=", project], check=True)
    (project / ".tools").symlink_to(PROJECT / ".tools")
    shutil.copytree(CACHE / "packages", project / "build/cache/packages", copy_function=os.link)

    started, elsewhere = time.monotonic(), os.environ | {"TZ": "Pacific/Auckland"}
    again = build_image(project / "image-here", project=project, umask=0o077, env=elsewhere)
    print(f"build: {time.monotonic() - started:.0f} s")
    assert not again.python.samefile(built.python)
    assert digests(again) == digests(built)
    shutil.rmtree(project)


def test_the_sbom_lists_what_is_installed(built):
    urls = [entry["purl"] for entry in json.loads(built.sbom.read_text())["components"]]
    for part in ("deb/debian/systemd@", "deb/debian/linux-image-", "conda/python@", "pypi/vllm@"):
        assert any(url.startswith(f"pkg:{part}") for url in urls), part
    assert not any(name in url for url in urls for name in ("/pytest@", "/qemu", "/apt@"))
