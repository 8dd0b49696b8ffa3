"""This machine's confidential hardware, and its bare reports. Nothing here uses the network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from keyturn_attestation.claims import Check, Platform
from keyturn_attestation.collect import tsm
from keyturn_attestation.collect.nvml import Nvml
from keyturn_attestation.collect.vtpm import Vtpm
from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.evidence import (
    MAX_CHAIN_LENGTH,
    AzureEvidence,
    CpuEvidence,
    GpuEvidence,
    SnpEvidence,
    TdxEvidence,
    quote_nonce,
)
from keyturn_attestation.verify import event_log, snp, spdm, tdx
from keyturn_attestation.verify.certificates import read_certificates

ROOT = Path("/")
GUEST_DEVICES: dict[Platform, str] = {"snp": "sev-guest", "tdx": "tdx_guest"}
VTPM = "dev/tpmrm0"
KINDS = {"snp": "AMD SEV-SNP", "tdx": "Intel TDX", "azure": "Azure, on AMD SEV-SNP"}
SWITCH_MODE = "have the host run NVIDIA's `nvidia_gpu_tools.py --set-cc-mode=on`, and reset the GPU"
NO_VM = (
    "this is no confidential VM (it has no /dev/sev-guest, /dev/tdx_guest or Azure vTPM; "
    "on one, load the sev-guest or tdx-guest module)"
)


@dataclass(frozen=True)
class Devices:
    root: Path
    platform: Platform
    nvml: Nvml

    def gpu_reports(self, nonce: bytes) -> list[GpuEvidence]:
        with _from("a GPU"):
            return [
                GpuEvidence(report=spdm.cut_to_length(report), chain=chain)
                for report, chain in zip(self.nvml.reports(nonce), self._gpu_chains, strict=True)
            ]

    def cpu_report(self, report_data: bytes) -> CpuEvidence:
        if self.platform == "azure":
            vtpm = Vtpm(self.root / VTPM)
            quote = vtpm.quote(quote_nonce(report_data))
            return AzureEvidence(hcl_report=vtpm.hcl_report(), chain=[], **quote._asdict())
        report, table = tsm.report(self.root, self.platform, report_data)
        with _from("the CPU"):
            if self.platform == "snp":
                signer = snp.parse_unverified(report, "genoa").signer  # any product will do
                return SnpEvidence(report=report, chain=tsm.host_certificate(table, signer))
            log = event_log.trim(tsm.event_log(self.root))
            return TdxEvidence(quote=tdx.trim(report), collateral="", event_log=log)

    @cached_property
    def _gpu_chains(self) -> list[list[bytes]]:
        return [read_certificates(pem)[:MAX_CHAIN_LENGTH] for pem in self.nvml.chains()]


def survey() -> tuple[list[Check], Devices | None]:
    """One check for each need, with what to do. There are devices if reports can be had."""
    platform = detect(ROOT)
    try:
        nvml = _open_driver()
        advice = "keep nvidia-persistenced running, or a confidential GPU works once a boot"
        driver = Check("nvidia driver", True, f"{nvml.driver}; {advice}")
    except CollectionFailed as error:
        nvml, driver = None, Check("nvidia driver", False, str(error))
    checks = [
        Check("confidential vm", bool(platform), KINDS[platform] if platform else NO_VM),
        _need("cpu reports", _probe, platform),
        driver,
        _need("gpu", lambda nvml: ", ".join(nvml.models()), nvml),
        _need("confidential mode", _confidential_mode, nvml),
    ]
    usable = all(check.passed for check in checks)
    checks.append(_need("developer tools", _developer_tools, nvml))
    return checks, Devices(ROOT, platform, nvml) if usable and platform and nvml else None


def detect(root: Path) -> Platform | None:
    for platform, device in GUEST_DEVICES.items():
        if (root / "dev" / device).exists():
            return platform
    try:  # under Azure's paravisor, a guest has neither device
        return "azure" if (root / VTPM).exists() and Vtpm(root / VTPM).is_azure_snp() else None
    except CollectionFailed:  # as without permission, which matters only on Azure
        with suppress(OSError):
            if b"Microsoft" in (root / "sys/class/dmi/id/sys_vendor").read_bytes():
                return "azure"
    return None


def _need[Found](name: str, action: Callable[[Found], str], found: Found | None) -> Check:
    if found is None:
        return Check(name, None, "needs the above")
    try:
        return Check(name, True, action(found))
    except CollectionFailed as error:
        return Check(name, False, str(error))


def _probe(platform: Platform) -> str:
    if platform != "azure":
        return tsm.probe(ROOT, platform)
    try:
        Vtpm(ROOT / VTPM).hcl_report()
    except CollectionFailed as error:
        raise CollectionFailed(f"{error}; run as root, or in the group tss") from None
    return "the vTPM, with the paravisor's report"


def _open_driver() -> Nvml:
    if not any((ROOT / path).exists() for path in ("dev/nvidiactl", "proc/driver/nvidia")):
        raise CollectionFailed(
            "it has no NVIDIA GPU (no /dev/nvidiactl; with an H100 or H200, "
            "install NVIDIA's open kernel driver)"
        )
    return Nvml()


def _confidential_mode(nvml: Nvml) -> str:
    if not nvml.mode().confidential:
        raise CollectionFailed(f"the GPU is not in confidential mode: {SWITCH_MODE}")
    return "on"


def _developer_tools(nvml: Nvml) -> str:
    if nvml.mode().developer_tools:
        raise CollectionFailed(f"on, which lets the host watch the GPU: {SWITCH_MODE}")
    return "off"


@contextmanager
def _from(device: str) -> Iterator[None]:
    try:
        yield
    except InvalidEvidence as error:
        raise CollectionFailed(f"{device} gave unusable evidence: {error}") from None
