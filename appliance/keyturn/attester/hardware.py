"""`keyturn serve` on real hardware."""

import logging

from keyturn.errors import KeyturnError
from keyturn.files import home
from keyturn.settings import Settings
from keyturn_attestation import roots
from keyturn_attestation.claims import Check
from keyturn_attestation.collect.collateral import Collateral
from keyturn_attestation.collect.devices import KINDS, Devices, survey
from keyturn_attestation.collect.machine import Machine
from keyturn_attestation.collect.sources import CollateralSettings
from keyturn_attestation.evidence import Hardware

log = logging.getLogger("keyturn")


def obstacles() -> list[str]:
    """What keeps this machine from giving reports, judged from local devices alone.

    Developer tools are no obstacle: `start` refuses them, and also makes the GPU not ready.
    """
    checks, devices = survey()
    return [] if devices else _lacking(checks)


def start(settings: Settings, set_ready: bool = True) -> Hardware:
    checks, devices = survey()
    if devices is None:
        raise KeyturnError(", and ".join(_lacking(checks)))
    real = machine(devices, settings.collateral)
    real.start(set_ready)
    log.info("verified this machine (%s) and its GPUs", KINDS[devices.platform])
    return real


def machine(devices: Devices, settings: CollateralSettings) -> Machine:
    return Machine(devices, Collateral(settings, home() / "collateral", roots.vendor_roots()))


def _lacking(checks: list[Check]) -> list[str]:
    return [check.detail for check in checks if check.passed is False]
