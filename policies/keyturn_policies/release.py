"""The release policy: which appliances a tenant trusts with its keys and prompts."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from keyturn_attestation.claims import (
    REGISTERS,
    AzureClaims,
    CacheMode,
    Check,
    Claims,
    CpuClaims,
    Document,
    Image,
    Platform,
    Roots,
    Signers,
    SnpClaims,
    TdxClaims,
    Version,
    platform_of,
)
from keyturn_policies.hardware import HardwareRules, SnpRules
from keyturn_policies.pins import Fingerprint, Model, Operator, Settings, at_least, one_of


class SimulatedRoots(Document):
    amd_roots: list[Fingerprint] = Field(min_length=1)
    nvidia_roots: list[Fingerprint] = Field(min_length=1)
    nvidia_rim_roots: list[Fingerprint] = Field(default=[], min_length=1)

    @property
    def roots(self) -> Roots:
        return Roots(
            amd=frozenset(self.amd_roots),
            intel=frozenset(),
            nvidia=frozenset(self.nvidia_roots),
            nvidia_rim=frozenset(self.nvidia_rim_roots),
            simulated=True,
        )


class Releases(Signers):
    minimum_version: Version

    @model_validator(mode="after")
    def _name_a_signer(self) -> Self:
        if not (self.identities or self.keys):
            raise ValueError("should name identities or keys")
        return self


class ReleasePolicy(HardwareRules):
    """Agents release to whatever a policy leaves open, so the main pins have no default."""

    version: Literal[1] = 1
    images: list[Image] = Field(default=[], min_length=1)
    releases: Releases | None = None
    models: list[Model] = Field(min_length=1)
    operators: list[Operator] = Field(min_length=1)
    cache_modes: list[CacheMode] = Field(default=["sealed"], min_length=1)
    settings: list[Settings] | None = Field(default=None, min_length=1)
    simulated: SimulatedRoots | None = None

    @model_validator(mode="after")
    def _leave_nothing_open(self) -> Self:
        if not (self.images or self.releases):
            raise ValueError("images: missing; pin them, or name a signer under [releases]")
        for name, rules in (("snp", self.snp), ("azure", self.azure)):
            if rules and not rules.minimum_tcb:
                raise ValueError(f"{name}.minimum_tcb: missing")
        if self.azure and self.azure.minimum_guest_svn is None:
            raise ValueError("azure.minimum_guest_svn: missing")
        if self.tdx and self.tdx.minimum_evaluation is None:
            raise ValueError("tdx.minimum_evaluation: missing")
        return self

    @property
    def platforms(self) -> list[Platform]:
        return [platform for platform in REGISTERS if getattr(self, platform)]

    def pins(self, cpu: CpuClaims) -> bool:
        """If not, the image needs a release manifest."""
        return bool(_check_image(cpu, self.images).passed)

    def check(self, claims: Claims) -> list[Check]:
        statement, images = claims.statement, self.images
        checks = self._check_cpu(claims)
        checks += [check for gpu in claims.gpus for check in self.gpu.check(gpu)]
        if self.releases and claims.release:
            minimum = self.releases.minimum_version
            checks.append(at_least("release version", claims.release.release, minimum))
            images = images + claims.release.images
        modes = sorted({*self.cache_modes, "sealed"})  # a sealed cache is rotated too
        checks += [
            _check_image(claims.cpu, images),
            one_of("model", statement.model, self.models),
            one_of("operator", statement.operator, self.operators),
            one_of("cache mode", statement.cache_mode, modes),
        ]
        if self.settings:
            checks.append(one_of("settings", statement.settings, self.settings))
        return checks

    def _check_cpu(self, claims: Claims) -> list[Check]:
        match cpu := claims.cpu:
            case SnpClaims() if claims.simulated and not self.platforms:
                return SnpRules(alias_check=False).check(cpu)
            case SnpClaims() if self.snp:
                risk = [] if claims.simulated or self.snp.accept_host_acpi else [HOST_ACPI]
                return self.snp.check(cpu) + risk
            case TdxClaims() if self.tdx:
                return self.tdx.check(cpu)
            case AzureClaims() if self.azure:
                return self.azure.check(cpu) + (
                    [] if self.azure.accept_guest_state else [GUEST_STATE]
                )
        named = " or ".join(self.platforms) or f"the policy to have a table [{cpu.platform}]"
        return [Check("platform", False, f"expected {named}, found {cpu.platform}")]


HOST_ACPI = Check(
    "host firmware",
    False,
    "expected snp.accept_host_acpi = true in the policy, found false: on bare SEV-SNP the host's "
    "ACPI code is not measured, and can write the guest's memory",
)

GUEST_STATE = Check(
    "guest state",
    False,
    "expected azure.accept_guest_state = true in the policy, found false: whoever can read or "
    "supply the VM's guest-state file has the vTPM's key, and can sign any PCRs",
)


def _check_image(cpu: CpuClaims, images: Sequence[dict[str, str]]) -> Check:
    def shown(image: dict[str, str], names: Sequence[str]) -> str:
        return ", ".join(f"{name} {image.get(name)}".removeprefix("measurement ") for name in names)

    found = cpu.registers
    candidates = [image for image in images if platform_of(image) == cpu.platform]
    differences = [
        [name for name in image if image[name] != found.get(name)] for image in candidates
    ]
    if [] in differences:
        return Check("image", True, shown(found, REGISTERS[cpu.platform][0]))
    expected = (
        " or ".join(map(shown, candidates, differences, strict=True))
        or f"no image for {cpu.platform}"
    )
    names = [name for name in found if any(name in some for some in differences)]
    detail = f"expected {expected}, found {shown(found, names or REGISTERS[cpu.platform][0])}"
    return Check("image", False, detail)
