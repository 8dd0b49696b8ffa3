"""How much a message may hold. The gateway has one worker, so parsing must never take long."""

import re
from dataclasses import dataclass

from keyturn.errors import ApiError

# The closing quote is optional, or an unclosed string would be scanned again from each later one.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


@dataclass(frozen=True)
class Limit:
    size: int
    values: int  # JSON keys and values
    containers: int  # JSON objects and arrays

    def refusal(self) -> ApiError:
        return ApiError(
            413,
            "request_too_large",
            f"The body may have {self.size:,} bytes, {self.values:,} JSON keys and values, and "
            f"{self.containers:,} objects and arrays at most.",
        )

    def allows(self, body: bytes) -> bool:
        if len(body) > self.size:
            return False
        if len(body) <= min(self.values, self.containers):
            return True
        structure, strings = _STRING.subn(b"", body, self.values + 1)
        return (
            max(strings, structure.count(b",") + structure.count(b":")) <= self.values
            and structure.count(b"{") + structure.count(b"[") <= self.containers
        )


CHALLENGE = Limit(size=1 << 10, values=10, containers=10)
QUERY = Limit(size=1 << 10, values=10, containers=10)
VISIT = Limit(size=1 << 20, values=25_000, containers=10)
GENERATION = Limit(size=8 << 20, values=300_000, containers=25_000)
