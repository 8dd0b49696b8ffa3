"""Real hardware with its collateral, which verifies itself before it serves."""

import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass

from keyturn_attestation.claims import Check, GpuMode
from keyturn_attestation.collect.collateral import Collateral
from keyturn_attestation.collect.devices import Devices
from keyturn_attestation.collect.store import now
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.evidence import CpuEvidence, GpuEvidence
from keyturn_attestation.verify import appraisal, nvidia
from keyturn_attestation.verify.checklist import Checklist

GPU_COLLATERAL = "gpu collateral"
HELD = "current, and signed by the vendor"


@dataclass(frozen=True)
class Machine:
    devices: Devices
    collateral: Collateral

    def gpu_mode(self) -> GpuMode:
        return self.devices.nvml.mode()

    def gpu_evidence(self, nonce: bytes) -> list[GpuEvidence]:
        return [self.collateral.complete(bare) for bare in self.devices.gpu_reports(nonce)]

    def cpu_evidence(self, report_data: bytes) -> CpuEvidence:
        return self.collateral.complete(self.devices.cpu_report(report_data))

    def start(self, set_ready: bool = True) -> None:
        """Lets the GPUs take work only if a tenant's verifiers would pass this machine.

        That needs root, so an unprivileged caller leaves it to whoever waits for it.
        """
        gpus = self.verify_gpus()
        # Making GPUs not ready lasts until a reboot, which a vendor's outage does not merit.
        if any(not check.passed and check.name != GPU_COLLATERAL for check in gpus):
            with suppress(CollectionFailed):
                self.devices.nvml.set_ready(False)
        if failed := [check for check in gpus + self.verify_cpu() if not check.passed]:
            reasons = "; ".join(f"{check.name}: {check.detail}" for check in failed)
            raise CollectionFailed(f"this machine fails its own verification: {reasons}")
        if set_ready:
            self.devices.nvml.set_ready(True)
        threading.Thread(target=self.collateral.keep_fresh, name="collateral", daemon=True).start()

    def verify_gpus(self) -> list[Check]:
        checks, gpus, nonce = Checklist(), [], secrets.token_bytes(32)
        try:
            mode, reports = self.gpu_mode(), self.devices.gpu_reports(nonce)
        except CollectionFailed as error:
            return [Check("gpu report", False, str(error))]
        for number, bare in enumerate(reports):
            found, claims = nvidia.verify(bare, nonce, self.collateral.roots, now())
            if claims:  # NVIDIA is not asked about what is not its GPU
                found = self._verify_completely(bare, nonce)
                gpus.append(claims)
            checks += appraisal.of_gpu(found, number, len(reports))
        checks.check("gpu mode", appraisal.verify_gpu_mode, mode, gpus)
        return appraisal.required(checks)

    def verify_cpu(self) -> list[Check]:
        report_data, step = secrets.token_bytes(64), "cpu report"
        try:
            bare = self.devices.cpu_report(report_data)
            step = "cpu collateral"
            evidence = self.collateral.complete(bare)
        except CollectionFailed as error:
            return [Check(step, False, str(error))]
        checks, _ = appraisal.verify_cpu(evidence, report_data, self.collateral.roots, now())
        return appraisal.required([Check(step, True, HELD), *checks])

    def _verify_completely(self, bare: GpuEvidence, nonce: bytes) -> Checklist:
        try:
            evidence = self.collateral.complete(bare)
        except CollectionFailed as error:
            return Checklist([Check(GPU_COLLATERAL, False, str(error))])
        checks, _ = nvidia.verify(evidence, nonce, self.collateral.roots, now())
        return Checklist([Check(GPU_COLLATERAL, True, HELD), *checks])
