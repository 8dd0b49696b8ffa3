"""NVIDIA GPU attestation reports: an SPDM 1.1 GET_MEASUREMENTS request, then its response."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from keyturn_attestation.certificates import verify_chain, verify_signature
from keyturn_attestation.claims import GpuClaims
from keyturn_attestation.errors import InvalidEvidence

REQUEST_HEADER = bytes.fromhex("11e001ff")
RESPONSE_HEADER = bytes.fromhex("1160")
NONCE_SIZE = 32
SCALAR_SIZE = 48
DRIVER_VERSION = 3
VBIOS_VERSION = 6


@dataclass(frozen=True)
class Report:
    nonce: bytes
    measurements: dict[int, bytes]  # by block index, from 1
    fields: dict[int, bytes]  # the opaque data, by type
    signed: bytes
    r: int
    s: int


def verify(
    report: bytes, chain: Sequence[bytes], nonce: bytes, roots: Collection[str], at: datetime
) -> GpuClaims:
    """Check the report's form, chain and signature, and that it answers `nonce`."""
    parsed = parse_unverified(report)
    verify_signature(verify_chain(chain, roots, at), parsed.r, parsed.s, parsed.signed)
    if parsed.nonce != nonce:
        raise InvalidEvidence("the report was made for another challenge or statement")
    if not {DRIVER_VERSION, VBIOS_VERSION} <= parsed.fields.keys():
        raise InvalidEvidence("the report does not name its driver and VBIOS")
    vbios = parsed.fields[VBIOS_VERSION]
    return GpuClaims(
        driver=parsed.fields[DRIVER_VERSION].rstrip(b"\0").decode("ascii", "replace"),
        vbios=(vbios[3::-1] + vbios[4:5]).hex(".").upper(),
    )


def parse_unverified(report: bytes) -> Report:
    reader = _Reader(report)
    if reader.take(len(REQUEST_HEADER)) != REQUEST_HEADER:
        raise InvalidEvidence("the report does not begin with an SPDM 1.1 measurement request")
    nonce = reader.take(NONCE_SIZE)
    reader.take(1)  # certificate slot
    if reader.take(len(RESPONSE_HEADER)) != RESPONSE_HEADER:
        raise InvalidEvidence("the report holds no SPDM 1.1 measurement response")
    reader.take(2)  # response parameters
    count = reader.number(1)
    measurements = _measurements(_Reader(reader.sized(3)), count)
    reader.take(NONCE_SIZE)  # the GPU's own
    fields = _fields(_Reader(reader.sized(2)))
    signed = report[: reader.position]
    r, s = (int.from_bytes(reader.take(SCALAR_SIZE), "big") for _ in range(2))
    if reader.remaining:
        raise InvalidEvidence("the report has unsigned data after its signature")
    return Report(nonce, measurements, fields, signed, r, s)


@dataclass
class _Reader:
    data: bytes
    position: int = 0

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def take(self, size: int) -> bytes:
        if size > self.remaining:
            raise InvalidEvidence("the report is cut short")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def sized(self, length_size: int) -> bytes:
        return self.take(self.number(length_size))


def _measurements(record: _Reader, count: int) -> dict[int, bytes]:
    values = {}
    for _ in range(count):
        index = record.number(1)
        record.take(1)  # specification
        block = _Reader(record.sized(2))
        block.take(1)  # value type
        values[index] = block.sized(2)
    if record.remaining or len(values) != count:
        raise InvalidEvidence("the report's measurements do not match their count")
    return values


def _fields(opaque: _Reader) -> dict[int, bytes]:
    fields = {}
    while opaque.remaining:
        kind = opaque.number(2)
        fields[kind] = opaque.sized(2)
    return fields
