"""What a tenant may use."""

from pydantic import Field

from keyturn_attestation.claims import Document

DEFAULT = "default"


class Plan(Document):
    """The defaults are the plan named `default`, until the operator defines another."""

    weight: float = Field(default=1, ge=0.01, le=100)  # its share of a busy engine
    requests_per_minute: int = Field(default=10_000, ge=1, le=1 << 40)
    tokens_per_minute: int = Field(default=10_000_000, ge=1, le=1 << 40)
    concurrency: int = Field(default=32, ge=1, le=1 << 20)
    context: int | None = Field(default=None, ge=2, le=1 << 30)  # default: the model's
    n: int = Field(default=128, ge=1, le=128)  # times the number of prompts
    users: int = Field(default=100_000, ge=0, le=1 << 30)  # who have ever been served
    adapters: int = Field(default=8, ge=0, le=64)
    parked_mib: int | None = Field(default=None, ge=0, le=1 << 30)  # default: parking.tenant_mib
