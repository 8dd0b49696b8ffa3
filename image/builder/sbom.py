"""What is in the image, as a CycloneDX document."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from image.builder import python
from image.builder.packages import Package, read_lock
from keyturn.image.build import Description

Component = dict[str, Any]


def write(path: Path, description: Description, debs: Iterable[Package], *more: Component) -> None:
    wheels = wheel_hashes()
    components = [
        *(component("deb/debian", one.name, one.version, [one.sha256]) for one in debs),
        *(component("conda", one.name, one.version, [one.sha256]) for one in read_lock("python")),
        *(
            component("pypi", name, version, wheels[name, version])
            for name, version in re.findall(r"(\S+)==(\S+)", python.WHEELS.read_text())
        ),
        *more,
    ]
    subject = {"name": f"keyturn-{description.profile}", "version": description.release}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": {"type": "operating-system"} | subject},
        "components": components,
    }
    path.write_text(json.dumps(document, indent=2) + "\n")


def component(kind: str, name: str, version: str, hashes: list[str]) -> Component:
    """A Python package's lock has a hash for each platform's wheel, and does not say whose."""
    entry: Component = {"type": "library", "name": name, "version": version}
    entry["purl"] = f"pkg:{kind}/{quote(name)}@{quote(version, safe=':')}"
    if len(hashes) == 1:
        entry["hashes"] = [{"alg": "SHA-256", "content": hashes[0]}]
    return entry


def wheel_hashes() -> dict[tuple[str, str], list[str]]:
    entries = re.findall(r"^(\S+)==(\S+)(.*(?:\n .*)*)", python.HASHES.read_text(), re.MULTILINE)
    return {(name, version): re.findall(r"sha256:(\w+)", rest) for name, version, rest in entries}
