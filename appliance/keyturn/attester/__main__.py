import sys
from pathlib import Path

from keyturn import logs
from keyturn.attester import hardware, server, simulation
from keyturn.attester.release import read_release
from keyturn.attester.witness import Witness
from keyturn.errors import KeyturnError
from keyturn.runtime import Runtime
from keyturn_attestation.errors import CollectionFailed

logs.start("attester")
runtime, origin, mode = Runtime(Path(sys.argv[1])), Path(sys.argv[2]), sys.argv[3]
try:
    witness = Witness(runtime)
    settings = witness.settings.relative_to(origin)
    release = read_release(settings.release) if settings.release else None
    if mode == "simulated":
        simulator, its_release = simulation.start(witness)
        attester = server.Attester(witness, simulator, release or its_release)
    else:
        attester = server.Attester(witness, hardware.start(settings), release)
except (KeyturnError, CollectionFailed, OSError) as error:
    sys.exit(f"attester: {error}")
server.serve(runtime.attester, attester)
