"""Simulated hardware that is kept in the home, and a policy that accepts an appliance on it."""

import json
import logging

import tomlkit

from keyturn.files import home, read_json, write_json
from keyturn.settings import Settings
from keyturn_attestation.claims import Roots, platform_of
from keyturn_attestation.simulate import cpu, paravisor
from keyturn_attestation.simulate.simulator import Simulator

POLICY = "simulated-policy.toml"

log = logging.getLogger("keyturn")


def simulator() -> Simulator:
    path = home() / "simulator.json"
    if not path.exists():
        write_json(path, Simulator.create())
    kept = read_json(path, Simulator)
    if kept.release_key is None:
        log.warning("%s can sign no collateral; delete it for full evidence and new roots", path)
    return kept


def policy(image: dict[str, str], model: str, settings: Settings, roots: Roots) -> str:
    platform = platform_of(image)
    pinned = f'images = ["{image.get("measurement")}"]\n' if platform == "snp" else ""
    text = f"""\
# Accepts one simulated appliance, which protects nothing from its host.
# `keyturn serve --simulate` and `keyturn image pack` write such a file anew each time.
version = 1

{pinned}models = ["{model}"]
operators = ["{settings.operator}"]
cache_modes = ["{settings.cache_mode}"]

# These replace the vendors' roots, and count only with KEYTURN_ALLOW_SIMULATED=1.
[simulated]
amd_roots = {json.dumps(sorted(roots.amd))}
nvidia_roots = {json.dumps(sorted(roots.nvidia))}
"""
    if not roots.nvidia_rim:
        return text
    text += f"nvidia_rim_roots = {json.dumps(sorted(roots.nvidia_rim))}\n\n"
    tables: dict[str, object] = {platform: {"minimum_tcb": {"genoa": cpu.TCB}}}
    if platform == "azure":
        trust = {"accept_guest_state": True, "minimum_guest_svn": paravisor.GUEST_SVN}
        tables = {"images": [image], platform: trust | {"minimum_tcb": {"genoa": cpu.TCB}}}
    return text + tomlkit.dumps(tables)
