"""`appliance.toml`: a closed schema, which can pass no flag, environment or code to the engine."""

import hashlib
import json
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from keyturn.errors import InputError
from keyturn.files import expand, home
from keyturn_attestation.claims import CacheMode, Document
from keyturn_attestation.collect.sources import CollateralSettings
from keyturn_policies.pins import Operator
from keyturn_policies.sharing import DEFAULT_Q, ITEM_TOKENS, WEEK

TypedPath = Annotated[Path, Field(strict=False)]


class EngineSettings(Document):
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    cache_dtype: Literal["auto", "fp8"] = "auto"
    max_context: int | None = Field(default=None, ge=16)
    max_sequences: int = Field(default=32, ge=1, le=1024)
    max_batch_tokens: int = Field(default=1024, ge=16, le=1 << 20)
    cache_mib: int = Field(default=1024, ge=1)
    burst_sequences: int | None = Field(default=None, ge=0)  # default: by device
    prefill_tokens: int | None = Field(default=None, ge=16)  # default: by device
    quantization: Literal["awq", "fp8"] | None = None  # as the weights are stored
    tool_parser: Literal["auto", "hermes", "llama3_json", "mistral"] = "auto"

    @model_validator(mode="after")
    def _check_dtype(self) -> Self:
        if self.device == "cuda" and self.dtype == "float32":
            raise ValueError('on device "cuda", set dtype to "bfloat16" or "float16"')
        return self


class ParkingSettings(Document):
    ram_mib: int = Field(default=1024, ge=0)
    disk_mib: int = Field(default=15 * 1024, ge=0)
    tenant_mib: int | None = Field(default=None, ge=1)  # default: a sixteenth of the two
    keep_hours: float = Field(default=WEEK / 3600, gt=0, le=WEEK / 3600)
    folder: TypedPath | None = None

    @model_validator(mode="after")
    def _check_share(self) -> Self:
        if (self.tenant_mib or 0) > (total := self.ram_mib + self.disk_mib):
            raise ValueError(f"tenant_mib is more than ram_mib and disk_mib together, {total}")
        return self


class SharingSettings(Document):
    catalogue: TypedPath | None = None
    pool_q: float = Field(default=DEFAULT_Q, ge=0, le=1)
    pool_mib: int | None = Field(default=None, ge=1)  # default: up to a quarter of the cache
    sponsor_tokens: int = Field(default=4096, ge=ITEM_TOKENS, le=1 << 20)


class AdapterSettings(Document):
    slots: int = Field(default=8, ge=0, le=256)  # on the device; 0 serves no adapters
    max_rank: Literal[8, 16, 32, 64, 128, 256] = 32
    max_mib: int = Field(default=512, ge=1, le=4096)  # of one adapter's file
    ram_mib: int = Field(default=2048, ge=1)  # for those that wait for a slot


class Settings(Document):
    version: Literal[1] = 1
    model: str = Field(min_length=1)
    revision: str | None = None
    name: str | None = Field(default=None, min_length=1)
    aliases: list[Annotated[str, Field(min_length=1)]] = []
    operator: Operator
    host: Annotated[str, AfterValidator(lambda text: str(ip_address(text.strip())))] = "0.0.0.0"
    port: int = Field(default=8443, ge=0, le=65535)
    cache_mode: CacheMode = "sealed"
    release: TypedPath | None = None
    engine: EngineSettings = EngineSettings()
    parking: ParkingSettings = ParkingSettings()
    sharing: SharingSettings = SharingSettings()
    adapters: AdapterSettings = AdapterSettings()
    collateral: CollateralSettings = CollateralSettings()

    def relative_to(self, origin: Path) -> Self:
        """With its paths resolved from the settings' own folder."""

        def resolved(table: Document, name: str) -> dict[str, Path | None]:
            path = getattr(table, name)
            return {name: path and origin / expand(path)}

        paths = {"collateral": "folder", "parking": "folder", "sharing": "catalogue"}
        tables = {
            name: (table := getattr(self, name)).model_copy(update=resolved(table, path))
            for name, path in paths.items()
        }
        return self.model_copy(update=tables | resolved(self, "release"))

    @property
    def model_name(self) -> str:
        return self.name or (Path(self.model).name if is_path(self.model) else self.model)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.model_name, *self.aliases]))


def find_settings(config: Path | None) -> Path:
    if not (config := config or home() / "appliance.toml").exists():
        raise InputError(f"there is no {config}; run `keyturn operator init`")
    return config


def settings_digest(file: bytes) -> str:
    return f"sha256:{hashlib.sha256(file).hexdigest()}"


def is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~"))


def template(model: str, operator: str) -> str:
    defaults = Settings(model=model, operator=operator)
    return f"""\
version = 1

# A Hugging Face name, or a folder of safetensors weights.
model = {json.dumps(model, ensure_ascii=False)}

# More names that requests may give it, so that applications need no change.
# aliases = ["gpt-4o-mini"]

# The public half of operator.key. It checks invites, and tenants' policies pin it.
operator = "{operator}"

port = {defaults.port}

# The image's release manifest, for tenants who name its signer. Its bundle lies beside it.
# release = "release.json"

# Idle tenants' caches wait here. With ram_mib and disk_mib both 0, nothing is parked.
[parking]
# ram_mib = {defaults.parking.ram_mib}
# disk_mib = {defaults.parking.disk_mib}
# tenant_mib = 1024  # default: a sixteenth of the two together
# keep_hours = {defaults.parking.keep_hours:g}
# folder = "parked"  # default: parked in the home

# What tenants may choose to share. Each is private until it does.
[sharing]
# catalogue = "catalogue.toml"  # a table [prompts], of NAME = "TEXT"
# pool_q = {defaults.sharing.pool_q}  # 0 offers no pool
# pool_mib = 256  # default: up to a quarter of the cache
# sponsor_tokens = {defaults.sharing.sponsor_tokens}

# Tenants' LoRA adapters.
[adapters]
# slots = {defaults.adapters.slots}  # how many run at once; 0 serves none
# max_rank = {defaults.adapters.max_rank}
# max_mib = {defaults.adapters.max_mib}
# ram_mib = {defaults.adapters.ram_mib}

[engine]
# device = "{defaults.engine.device}"  # or "cuda"
# dtype = "{defaults.engine.dtype}"  # or "bfloat16" or "float16", as a GPU needs
# cache_dtype = "{defaults.engine.cache_dtype}"  # or "fp8"
# max_context = 4096  # default: the model's limit, or as much as the cache holds
# max_sequences = {defaults.engine.max_sequences}
# max_batch_tokens = {defaults.engine.max_batch_tokens}
# cache_mib = {defaults.engine.cache_mib}
# burst_sequences = 128  # what bursts may add to a step that others share; default: by device
# prefill_tokens = 512  # of one tenant's prompts in a step; default: by device
# quantization = "awq"  # or "fp8", if the model's weights are stored so
# tool_parser = "auto"  # as the chat template writes calls; or "hermes", "llama3_json", "mistral"

# [collateral]
# folder = "vendors"  # instead of asking AMD, Intel and NVIDIA
"""
