"""Starting an appliance, and the programs that it is measured beside. All stay on loopback."""

import os
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.appliance import Appliance, eventually, stop
from tests.support.models import placeholder_model

PEERS = Path(__file__).parents[1] / "build/peers"
START_SECONDS = 3600  # a large model is hashed and then loaded
# Checked and counted like any plan, but never reached.
PLAN = f"""[default]
requests_per_minute = {1 << 30}
tokens_per_minute = {1 << 40}
concurrency = 1000
"""


@contextmanager
def scratch():
    """A folder for one benchmark, with the environment that its processes need."""
    os.environ.update(
        KEYTURN_ALLOW_SIMULATED="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        DO_NOT_TRACK="1",
        no_proxy="127.0.0.1",
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile its modules
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def serving(folder, model, patches=(), **tables):
    """A simulated appliance. `tables` are its settings."""
    folder.mkdir(exist_ok=True)
    with closing(Appliance(folder, model, patches)) as appliance:
        appliance.start_seconds = START_SECONDS
        for table, values in tables.items():
            appliance.set_table(table, **values)
        (plans := folder / "plans.toml").write_text(PLAN)
        appliance.start().operator("plans", plans)
        yield appliance


def serving_stub(folder):
    return serving(folder, placeholder_model(folder / "stub"), ["steady_engine.behind_routes"])


def peer(name):
    if not (program := PEERS / name / "bin" / name).exists():
        raise SystemExit(f"{name} is missing; run `make build/peers/{name}/installed`")
    return program


@contextmanager
def listening(port, command, log, **environment):
    """Runs a server that is to listen on `port`."""

    def is_up():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        eventually(is_up, START_SECONDS)
        yield f"http://127.0.0.1:{port}"
    finally:
        stop(process)
