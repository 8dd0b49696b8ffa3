"""The operator's published system prompts, which tenants at the `catalogue` level read."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import Field

from keyturn.protocol.invite import Name
from keyturn_attestation.claims import Document

MAX_PROMPTS = 1000


class Catalogue(Document):
    version: Literal[1] = 1
    prompts: dict[Name, Annotated[str, Field(min_length=1)]] = Field(max_length=MAX_PROMPTS)

    @property
    def digest(self) -> str | None:
        """Of the names and texts, however the file spells them. An empty catalogue is none."""
        canonical = json.dumps(self.prompts, sort_keys=True, separators=(",", ":"))
        return f"sha256:{hashlib.sha256(canonical.encode()).hexdigest()}" if self.prompts else None
