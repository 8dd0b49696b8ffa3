"""What a policy asks of each kind of hardware."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from keyturn_attestation.claims import (
    AzureClaims,
    Check,
    Document,
    GpuClaims,
    Processor,
    SnpClaims,
    TdxClaims,
    Version,
)
from keyturn_policies.azure import CURRENT_ID_KEY
from keyturn_policies.pins import ChipId, Digest384, IdKey, at_least, off, one_of

Level = Annotated[int, Field(ge=0, le=255)]
TdxStatus = Literal[
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
]


class TcbFloor(Document):
    fmc: Level | None = None
    bootloader: Level
    tee: Level
    snp: Level
    microcode: Level
    mitigations: int = Field(default=0, ge=0, lt=1 << 64)  # bits that must be set

    def check(self, claims: SnpClaims) -> Check:
        """The host picks the reported TCB, and can roll back to the committed one."""
        faults = [
            f"{kind} {component}: expected {floor} or more, found {level}"
            for kind, levels in claims.tcb.items()
            for component, level in levels.items()
            if level < (floor := getattr(self, component))
        ] + [
            f"{kind} mitigations: expected the bits {self.mitigations:#x}, found {bits:#x}"
            for kind, bits in claims.mitigations.items()
            if self.mitigations & ~bits
        ]
        held = ", ".join(f"{name} {level}" for name, level in claims.tcb["reported"].items())
        return Check("cpu firmware", not faults, "; ".join(faults) or held)


class _AmdRules(Document):
    minimum_tcb: dict[Processor, TcbFloor] = {}
    signers: list[Literal["vcek", "vlek"]] = Field(default=["vcek"], min_length=1)
    chip_ids: list[ChipId] | None = Field(default=None, min_length=1)
    alias_check: bool = True

    @model_validator(mode="after")
    def _fmc_on_turin_alone(self) -> Self:
        for processor, floor in self.minimum_tcb.items():
            if (floor.fmc is not None) != processor.startswith("turin"):
                raise ValueError(
                    f"minimum_tcb.{processor}: turin needs fmc, and the others have none"
                )
        return self

    def _check_chip(self, claims: SnpClaims, vmpl: int) -> list[Check]:
        checks = [
            off("debugging", claims.debug),
            off("migration agent", claims.migration_agent),
            one_of("privilege level", f"VMPL {claims.vmpl}", [f"VMPL {vmpl}"]),
            one_of("signing key", claims.signer, self.signers),
            self._check_firmware(claims),
        ]
        if self.alias_check:  # without it, a tampered memory module can alias the guest's pages
            checks.append(one_of("alias check", "done" if claims.alias_check else "none", ["done"]))
        if self.chip_ids:
            pins = [pin.ljust(128, "0") for pin in self.chip_ids]
            checks.append(one_of("chip", claims.chip_id, pins))
        return checks

    def _check_firmware(self, claims: SnpClaims) -> Check:
        if not self.minimum_tcb:
            return Check("cpu firmware", None, "no minimum_tcb was given")
        if claims.processor not in self.minimum_tcb:
            return one_of("cpu firmware", claims.processor, list(self.minimum_tcb))
        return self.minimum_tcb[claims.processor].check(claims)


class SnpRules(_AmdRules):
    vmpl: int = Field(default=0, ge=0, le=3)
    accept_host_acpi: bool = False

    def check(self, claims: SnpClaims) -> list[Check]:
        return self._check_chip(claims, self.vmpl)


class AzureRules(_AmdRules):
    id_keys: list[IdKey] = [CURRENT_ID_KEY]
    paravisors: list[Digest384] = []
    minimum_guest_svn: int | None = Field(default=None, ge=0)  # the paravisor's
    accept_guest_state: bool = False

    def check(self, claims: AzureClaims) -> list[Check]:
        """Any SNP guest can vouch for a TPM key of its own, so it must be Microsoft's paravisor."""
        checks = [*self._check_chip(claims.snp, vmpl=0), self._check_paravisor(claims.snp)]
        if self.minimum_guest_svn is not None:
            checks.append(
                at_least("paravisor version", claims.snp.guest_svn, self.minimum_guest_svn)
            )
        return checks

    def _check_paravisor(self, snp: SnpClaims) -> Check:
        accepted = [f"ID key {key}" for key in self.id_keys]
        accepted += [f"measurement {measurement}" for measurement in self.paravisors]
        found = [f"ID key {snp.id_key}", f"measurement {snp.measurement}"]
        match = next((shown for shown in found if shown in accepted), " and ".join(found))
        return one_of("paravisor", match, accepted or ["none"])


class TdxRules(Document):
    statuses: list[TdxStatus] = Field(default=["UpToDate"], min_length=1)
    # Intel keeps signing older evaluations, under which old firmware is still up to date.
    minimum_evaluation: int | None = Field(default=None, ge=0)

    def check(self, claims: TdxClaims) -> list[Check]:
        status = one_of("cpu firmware", claims.status, self.statuses)
        if claims.advisories:
            detail = f"{status.detail} ({', '.join(claims.advisories)})"
            status = Check(status.name, status.passed, detail)
        if self.minimum_evaluation is None:
            return [status]
        return [status, at_least("tcb evaluation", claims.evaluation, self.minimum_evaluation)]


class GpuRules(Document):
    minimum_driver: Version | None = None

    def check(self, claims: GpuClaims) -> list[Check]:
        if self.minimum_driver is None:
            return []
        return [at_least("gpu driver", claims.driver, self.minimum_driver)]


class HardwareRules(Document):
    """A platform without a table is refused."""

    snp: SnpRules | None = None
    tdx: TdxRules | None = None
    azure: AzureRules | None = None
    gpu: GpuRules = GpuRules()
