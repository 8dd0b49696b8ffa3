"""Simulated hardware: for `serve --simulate`, with a release and a policy, or for the image."""

from importlib.metadata import version

from keyturn import simulated
from keyturn.attester.witness import Witness
from keyturn.errors import KeyturnError
from keyturn.files import bundle_beside, home, read_json, write_text
from keyturn.runtime import Runtime
from keyturn_attestation.claims import Manifest
from keyturn_attestation.collect.vtpm import Vtpm
from keyturn_attestation.evidence import SignedManifest
from keyturn_attestation.simulate import cpu, release
from keyturn_attestation.simulate.paravisor import Paravisor
from keyturn_attestation.simulate.simulator import Simulator
from keyturn_policies.azure import CURRENT_ID_KEY


def start(witness: Witness) -> tuple[Simulator, SignedManifest | None]:
    simulator = simulated.simulator()
    image = {"measurement": cpu.MEASUREMENT.hex()}
    policy = simulated.policy(image, witness.model, witness.settings, simulator.roots)
    write_text(home() / simulated.POLICY, policy, replace=True)
    if simulator.release_key is None:
        return simulator, None
    return simulator, _publish(simulator.release_key)


def over_tpm(runtime: Runtime) -> Paravisor:
    """For the simulated image."""
    if not runtime.simulator_file.exists():
        raise KeyturnError("these disks were packed for the h100 image, and this is the simulated")
    simulator = read_json(runtime.simulator_file, Simulator)
    return Paravisor(simulator, Vtpm(), bytes.fromhex(CURRENT_ID_KEY))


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
