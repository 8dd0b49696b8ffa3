"""The operator's published system prompts, which tenants at the `catalogue` level read."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from keyturn.errors import InputError
from keyturn.files import read_toml
from keyturn.protocol.names import NAME, NAME_RULE
from keyturn_attestation.claims import Document

MAX_PROMPTS = 1000


class Catalogue(Document):
    version: Literal[1] = 1
    prompts: dict[str, Annotated[str, Field(min_length=1)]] = Field(max_length=MAX_PROMPTS)

    @field_validator("prompts")
    @classmethod
    def _check_names(cls, prompts: dict[str, str]) -> dict[str, str]:
        for name in prompts:
            if not re.fullmatch(NAME, name):
                raise ValueError(f"a name is {NAME_RULE}, not {name[:80]!r}")
        return prompts

    @property
    def digest(self) -> str | None:
        """Of the names and texts, however the file spells them. An empty catalogue is none."""
        canonical = json.dumps(self.prompts, sort_keys=True, separators=(",", ":"))
        return f"sha256:{hashlib.sha256(canonical.encode()).hexdigest()}" if self.prompts else None


def read_catalogue(path: Path | None) -> Catalogue:
    try:
        return read_toml(path, Catalogue) if path else Catalogue(prompts={})
    except InputError as error:
        form = 'a table [prompts], with a line NAME = "TEXT" for each prompt'
        raise InputError(f"{error}. `sharing.catalogue` names a TOML file with {form}") from None
