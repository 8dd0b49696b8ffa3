"""A simulated machine: a CPU, a GPU, and the vendors behind them."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal, Self

from pydantic import Field

from keyturn_attestation.claims import Document, GpuMode, Roots
from keyturn_attestation.evidence import GpuEvidence, SnpEvidence
from keyturn_attestation.simulate import cpu, gpu
from keyturn_attestation.simulate.pki import Signer, dump_key, p384


class Simulator(Document):
    """Save it as JSON to keep its roots. Version 1 kept no keys that could sign collateral."""

    version: Literal[1, 2] = 2
    cpu: Signer
    gpu: Signer
    rim: Signer | None = None
    release_key: bytes | None = Field(default=None, repr=False)

    @classmethod
    def create(cls) -> Self:
        return cls(
            cpu=cpu.create(),
            gpu=gpu.create(),
            rim=gpu.create_rim_signer(),
            release_key=dump_key(p384()),
        )

    def __hash__(self) -> int:
        return hash(self.cpu.key)

    @property
    def roots(self) -> Roots:
        return Roots(
            amd=self.cpu.root,
            intel=frozenset(),
            nvidia=self.gpu.root,
            nvidia_rim=self.rim.root if self.rim else frozenset(),
            simulated=True,
        )

    def gpu_mode(self) -> GpuMode:
        return GpuMode(confidential=True, developer_tools=False, production=True, plain_links=False)

    def gpu_evidence(self, nonce: bytes) -> list[GpuEvidence]:
        bare = GpuEvidence(report=gpu.report(self.gpu, nonce), chain=self.gpu.chain)
        return [bare.model_copy(update=_gpu_collateral(self, _this_hour()))]

    def cpu_evidence(self, report_data: bytes) -> SnpEvidence:
        report = cpu.sign_report(self.cpu, cpu.unsigned_report(self.cpu, report_data))
        return SnpEvidence(report=report, chain=self.cpu.chain, crl=_crl(self, _this_hour()))


def _this_hour() -> datetime:
    return datetime.now(UTC).replace(minute=0, second=0, microsecond=0)


@lru_cache(maxsize=2)
def _crl(machine: Simulator, issued: datetime) -> bytes | None:
    return cpu.crl(machine.cpu, issued) if machine.cpu.issuer_keys else None


@lru_cache(maxsize=2)
def _gpu_collateral(machine: Simulator, issued: datetime) -> dict[str, object]:
    if machine.rim is None:
        return {}
    return {
        "driver_rim": gpu.driver_rim(machine.rim),
        "vbios_rim": gpu.vbios_rim(machine.rim),
        "ocsp": gpu.ocsp_answers(machine.gpu, machine.rim, issued),
    }
