"""Reading binary formats, without ever reading past their end."""

from dataclasses import dataclass
from typing import Literal

from keyturn_attestation.errors import InvalidEvidence


@dataclass
class Reader:
    data: bytes
    subject: str  # for messages, such as "the report"
    order: Literal["little", "big"] = "little"
    position: int = 0

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def take(self, size: int) -> bytes:
        if size > self.remaining:
            raise InvalidEvidence(f"{self.subject} is cut short")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), self.order)

    def sized(self, length_size: int) -> bytes:
        return self.take(self.number(length_size))

    def nested(self, length_size: int) -> Reader:
        return Reader(self.sized(length_size), self.subject, self.order)
