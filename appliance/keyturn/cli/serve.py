from importlib.util import find_spec
from typing import Annotated

import typer

from keyturn.cli.common import Config
from keyturn.errors import KeyturnError


def serve(
    config: Config = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Simulate the hardware, and listen on loopback.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: the one in the settings.")
    ] = None,
) -> None:
    """Run the appliance until SIGTERM."""
    from keyturn import logs
    from keyturn.settings import find_settings

    if not simulate:
        _require_hardware()
    if not find_spec("vllm"):
        raise KeyturnError("this install is the client only; add keyturn's `appliance` extra")
    config = find_settings(config)

    from keyturn import supervisor

    logs.start("serve")
    supervisor.serve(config, port, simulate)


def _require_hardware() -> None:
    from keyturn.attester.hardware import obstacles

    if lacking := obstacles():
        raise KeyturnError(
            f"refusing to serve without confidential hardware: {', and '.join(lacking)}. "
            "`keyturn doctor` says more. To try keyturn with no protection from the host, "
            "add --simulate"
        )
