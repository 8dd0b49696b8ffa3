"""The guessing game and the uncovered channels on the real engine, by real first-token times.

Run as `make bench-probe`, on a quiet machine. Arguments go to `keyturn sharing probe`. The last
line is JSON.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.timing import report
from tests.support.appliance import KEYTURN, Appliance
from tests.support.models import WIDE, tiny_model

# A cache that the occupancy channel can fill and, as on a GPU, more than a tenant may park.
ENGINE = {"max_context": 1024, "cache_mib": 16}
PARKING = {"tenant_mib": 4}
FIGURES = "advantage", "lower", "upper", "probes_needed", "games", "hit_ms", "miss_ms", "effect_ms"


def probe(appliance, options):
    place = "--url", appliance.url, "--policy", appliance.policy
    done = subprocess.run(
        [*KEYTURN, "sharing", "probe", *place, "--json", *options],
        env=appliance.home.environment(),
        stdout=subprocess.PIPE,
    )
    found = json.loads(done.stdout)
    assert "error" not in found, found
    return found


def figures(entry):
    shown = {name: entry[name] for name in (*FIGURES, "note") if name in entry}
    return {name: round(x, 3) if isinstance(x, float) else x for name, x in shown.items()}


def main():
    os.environ.update(
        KEYTURN_ALLOW_SIMULATED="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        DO_NOT_TRACK="1",
        no_proxy="127.0.0.1",
    )
    with tempfile.TemporaryDirectory() as name:
        model = tiny_model(Path(name) / "tiny", **WIDE)
        with closing(Appliance(Path(name), model)) as appliance:
            appliance.set_table("engine", **ENGINE)
            appliance.set_table("parking", **PARKING)
            appliance.start()
            start = time.monotonic()
            found = probe(appliance, sys.argv[1:])
            run = {"verdict": found["pool"]["verdict"], "seconds": round(time.monotonic() - start)}
    report({name: figures(entry) for name, entry in found.items()} | {"run": run})
    sys.exit(run["verdict"] != "pass")


if __name__ == "__main__":
    main()
