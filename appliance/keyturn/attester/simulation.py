"""`serve --simulate`: hardware that is kept in the home, and a policy that accepts it."""

import json

from keyturn.attester.witness import Witness
from keyturn.files import home, read_json, write_json, write_text
from keyturn_attestation.simulator import MEASUREMENT, Simulator


def start(witness: Witness) -> Simulator:
    path = home() / "simulator.json"
    if not path.exists():
        write_json(path, Simulator.create())
    simulator = read_json(path, Simulator)
    policy = f"""\
# Accepts one simulated appliance, which protects nothing from its host.
# `keyturn serve --simulate` writes this file anew at each start.
version = 1

images = ["{MEASUREMENT.hex()}"]
models = ["{witness.model}"]
operators = ["{witness.settings.operator}"]
cache_modes = ["{witness.settings.cache_mode}"]

# These replace AMD's and NVIDIA's roots, and count only with KEYTURN_ALLOW_SIMULATED=1.
[simulated]
amd_roots = {json.dumps(sorted(simulator.roots.amd))}
nvidia_roots = {json.dumps(sorted(simulator.roots.nvidia))}
"""
    write_text(home() / "simulated-policy.toml", policy, replace=True)
    return simulator
