"""What a tenant and its appliance say to each other about adapters."""

import hmac
from typing import Literal

from pydantic import JsonValue

from keyturn.protocol.holdings import NameId, Version
from keyturn.protocol.names import Name
from keyturn_attestation.claims import Document

MAX_JSON_BYTES = 1 << 20  # of a manifest, and of a safetensors header
LENGTH_BYTES = 8

State = Literal["served", "other_model", "over_plan", "over_limits", "missing"]


class Terms(Document):
    """What an adapter must fit."""

    model: str
    modules: dict[str, tuple[int, int]]  # the sizes of each one's output and input
    max_rank: int
    max_bytes: int
    max_adapters: int


class Manifest(Document):
    """Leads an upload, behind its length. The safetensors file follows."""

    version: Literal[1] = 1
    name: Name
    key_check: NameId  # the name's id under the newest storage key
    config: dict[str, JsonValue]  # adapter_config.json, with patterns spelled out as modules' names
    any_base: bool = False

    def framed(self) -> bytes:
        text = self.model_dump_json().encode()
        return len(text).to_bytes(LENGTH_BYTES, "little") + text


class Stored(Document):
    """An upload is served once the tenant's record has this version under its name."""

    version: Version


class Listed(Document):
    id: NameId
    state: State
    # These are in the encrypted file, and so unknown if it is missing.
    name: str | None = None
    rank: int | None = None
    size: int | None = None
    created: int | None = None


class Listing(Document):
    adapters: list[Listed]


def name_id(storage_key: bytes, name: str) -> str:
    named = b"keyturn adapter name v1" + name.encode(errors="replace")
    return hmac.digest(storage_key, named, "sha256")[:16].hex()
