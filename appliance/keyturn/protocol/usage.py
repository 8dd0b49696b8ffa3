"""Asking for usage, a page at a time, and the token with which metrics are read."""

from typing import Annotated, Literal

from pydantic import Field

from keyturn.protocol.signing import Signed
from keyturn_attestation.claims import Document

HOUR = 3600  # usage is kept by the UTC hour

Hour = Annotated[int, Field(ge=0, le=1 << 40, multiple_of=HOUR)]  # in Unix time


class UsageQuery(Document):
    start: Hour
    end: Hour  # the first that is left out
    cursor: str = Field(default="", max_length=200, pattern="^[ -~]*$")  # the last page's `next`


class UsageRow(Document):
    account: str
    tenant: str
    plan: str
    pseudonym: str  # empty for tokens that name no user
    label: str | None  # the user's name, sealed. The operator is not sent it.
    requests: int
    failed: int
    prompt_tokens: int
    completion_tokens: int


class UsagePage(Document):
    rows: list[UsageRow]
    next: str | None  # a page may be empty and still not the last


class MetricsToken(Signed):
    """Signed by the operator. It opens `/metrics` and nothing else."""

    kind = "keyturn-metrics"

    version: Literal[1] = 1
    exp: int
