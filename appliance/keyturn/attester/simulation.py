"""`serve --simulate`: hardware that is kept in the home, its release, and a policy for it."""

import json
import logging
from importlib.metadata import version

from keyturn.attester.witness import Witness
from keyturn.files import bundle_beside, home, read_json, write_json, write_text
from keyturn_attestation.claims import Manifest, Roots
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.simulate import cpu, release
from keyturn_attestation.simulate.simulator import Simulator

log = logging.getLogger("keyturn")


def start(witness: Witness) -> tuple[Simulator, SignedManifest | None]:
    path = home() / "simulator.json"
    if not path.exists():
        write_json(path, Simulator.create())
    simulator = read_json(path, Simulator)
    write_text(home() / "simulated-policy.toml", _policy(witness, simulator.roots), replace=True)
    if simulator.release_key is None:
        log.warning("%s can sign no collateral; delete it for full evidence and new roots", path)
        return simulator, None
    return simulator, _publish(simulator.release_key)


def _publish(key: bytes) -> SignedManifest:
    images = [{"measurement": cpu.MEASUREMENT.hex()}]
    manifest = Manifest(
        format="keyturn-release", version=1, release=version("keyturn"), images=images
    )
    signed, path = release.sign(manifest, key), home() / "simulated-release.json"
    write_text(path, signed.manifest.decode(), replace=True)
    write_text(bundle_beside(path), signed.bundle.decode(), replace=True)
    write_text(path.with_suffix(".pub"), release.public_pem(key), replace=True)
    return signed


def _policy(witness: Witness, roots: Roots) -> str:
    policy = f"""\
# Accepts one simulated appliance, which protects nothing from its host.
# `keyturn serve --simulate` writes this file anew at each start.
version = 1

images = ["{cpu.MEASUREMENT.hex()}"]
models = ["{witness.model}"]
operators = ["{witness.settings.operator}"]
cache_modes = ["{witness.settings.cache_mode}"]

# These replace the vendors' roots, and count only with KEYTURN_ALLOW_SIMULATED=1.
[simulated]
amd_roots = {json.dumps(sorted(roots.amd))}
nvidia_roots = {json.dumps(sorted(roots.nvidia))}
"""
    if roots.nvidia_rim:
        policy += f"nvidia_rim_roots = {json.dumps(sorted(roots.nvidia_rim))}\n"
        policy += "\n[snp.minimum_tcb.genoa]\n"
        policy += "".join(f"{component} = {level}\n" for component, level in cpu.TCB.items())
    return policy
