import sys
from pathlib import Path

from keyturn import logs
from keyturn.attester import server, simulation
from keyturn.attester.witness import Witness
from keyturn.errors import KeyturnError
from keyturn.runtime import Runtime

logs.start("attester")
runtime = Runtime(Path(sys.argv[1]))
try:
    witness = Witness(runtime)
    hardware = simulation.start(witness)
except (KeyturnError, OSError) as error:
    sys.exit(f"attester: {error}")
server.serve(runtime.attester, witness, hardware)
