import sys
from pathlib import Path

from keyturn import logs
from keyturn.attester import hardware, server, simulation
from keyturn.attester.witness import Witness
from keyturn.errors import KeyturnError
from keyturn.runtime import Runtime
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.evidence import Hardware, SignedManifest

logs.start("attester")
runtime, origin, mode = Runtime(Path(sys.argv[1])), Path(sys.argv[2]), sys.argv[3]
machine: Hardware
try:
    witness = Witness(runtime)
    release = None
    if mode == "simulated":
        machine, release = simulation.start(witness)
    elif mode == "image-simulated":
        machine = simulation.over_tpm(runtime)
    else:
        machine = hardware.start(witness.settings.relative_to(origin), set_ready=mode != "image")
    if runtime.release_file.exists():
        release = SignedManifest.model_validate_json(runtime.release_file.read_bytes())
except (KeyturnError, CollectionFailed, OSError) as error:
    sys.exit(f"attester: {error}")
server.serve(runtime.attester, server.Attester(witness, machine, release))
