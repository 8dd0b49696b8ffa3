"""The GPUs' reports and confidential state, through NVIDIA's management library."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from keyturn_attestation.claims import GpuMode
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.evidence import MAX_GPUS


class Nvml:
    """Never shut down: a confidential GPU that loses its last client needs a reset."""

    def __init__(self) -> None:
        try:
            import pynvml
        except ImportError:
            raise CollectionFailed("no nvidia-ml-py: add keyturn's `appliance` extra") from None
        self._library = pynvml
        with self._asking("to start") as nvml:
            nvml.nvmlInit()
            count = nvml.nvmlDeviceGetCount()
            self._gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
            self.driver: str = nvml.nvmlSystemGetDriverVersion()

    def models(self) -> list[str]:
        """Raises unless every GPU can attest."""
        if not 1 <= len(self._gpus) <= MAX_GPUS:
            raise CollectionFailed(f"expected 1 to {MAX_GPUS} GPUs, found {len(self._gpus)}")
        with self._asking("to describe the GPUs") as nvml:
            able = (nvml.NVML_DEVICE_ARCH_HOPPER, nvml.NVML_DEVICE_ARCH_BLACKWELL)
            names = [nvml.nvmlDeviceGetName(gpu) for gpu in self._gpus]
            for gpu, name in zip(self._gpus, names, strict=True):
                if nvml.nvmlDeviceGetArchitecture(gpu) not in able:
                    raise CollectionFailed(f"expected an H100, H200 or Blackwell GPU, found {name}")
        return names

    def mode(self) -> GpuMode:
        with self._asking("to give the confidential state") as nvml:
            state = nvml.nvmlSystemGetConfComputeState()
            settings = nvml.c_nvmlSystemConfComputeSettings_v1_t()
            with suppress(nvml.NVMLError_FunctionNotFound):  # a driver with no multi-GPU modes
                nvml.nvmlSystemGetConfComputeSettings(ctypes.byref(settings))
            encrypted = (nvml.NVML_CC_SYSTEM_MULTIGPU_NONE, nvml.NVML_CC_SYSTEM_MULTIGPU_NVLE)
            return GpuMode(
                confidential=state.ccFeature == nvml.NVML_CC_SYSTEM_FEATURE_ENABLED,
                developer_tools=state.devToolsMode != nvml.NVML_CC_SYSTEM_DEVTOOLS_MODE_OFF,
                production=state.environment == nvml.NVML_CC_SYSTEM_ENVIRONMENT_PROD,
                plain_links=settings.multiGpuMode not in encrypted,
            )

    def reports(self, nonce: bytes) -> list[bytes]:
        with self._asking("to give a report") as nvml:
            found = [
                nvml.nvmlDeviceGetConfComputeGpuAttestationReport(gpu, nonce) for gpu in self._gpus
            ]
        return [bytes(one.attestationReport)[: one.attestationReportSize] for one in found]

    def chains(self) -> list[bytes]:
        """As PEM."""
        with self._asking("to give a certificate chain") as nvml:
            found = [nvml.nvmlDeviceGetConfComputeGpuCertificate(gpu) for gpu in self._gpus]
        return [bytes(one.attestationCertChain)[: one.attestationCertChainSize] for one in found]

    def set_ready(self, ready: bool) -> None:
        """Once ready GPUs are made not ready, the driver refuses to make them ready again."""
        advice = "; this needs root, and a reboot if they were made not ready before"
        with self._asking("to set the GPUs' ready state", advice) as nvml:
            if bool(nvml.nvmlSystemGetConfComputeGpusReadyState()) != ready:
                nvml.nvmlSystemSetConfComputeGpusReadyState(int(ready))

    @contextmanager
    def _asking(self, what: str, advice: str = "") -> Iterator[Any]:
        try:
            yield self._library
        except self._library.NVMLError as error:
            raise CollectionFailed(f"NVIDIA's driver failed {what} ({error}){advice}") from None
