"""An NVIDIA GPU's report: an SPDM 1.1 GET_MEASUREMENTS request (DMTF DSP0274), then its answer."""

import re
from dataclasses import dataclass
from enum import IntEnum

from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.verify.reader import Reader

REQUEST_HEADER = bytes.fromhex("11e001ff")
RESPONSE_HEADER = bytes.fromhex("1160")
NONCE_SIZE = 32
SCALAR_SIZE = 48
DMTF_SPECIFICATION = 1
MAX_REPORT_BYTES = 64 << 10


class Field(IntEnum):
    """The types of opaque data that bear on a verdict. Drivers add others."""

    DRIVER_VERSION = 3
    VBIOS_VERSION = 6
    NVDEC0_STATUS = 11
    CHIP_SKU = 15
    PROJECT = 17
    PROJECT_SKU = 18
    FIRMWARE_ID = 20
    PROTECTED_PCIE_STATUS = 21
    CHIP_NAME = 35
    FEATURE_FLAG = 36


ENABLED, DISABLED = b"\xaa", b"\x55"  # the values of a status field


@dataclass(frozen=True)
class Report:
    nonce: bytes
    measurements: dict[int, bytes]  # by RIM index, which is one less than the block's
    fields: dict[int, bytes]
    signed: bytes
    r: int
    s: int

    @property
    def driver(self) -> str:
        return self.text(Field.DRIVER_VERSION, r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}")

    @property
    def vbios(self) -> str:
        packed = self.fields.get(Field.VBIOS_VERSION, b"")
        if len(packed) < 5:
            raise InvalidEvidence("the report does not give its VBIOS version")
        return (packed[3::-1] + packed[4:5]).hex(".").upper()

    def text(self, field: Field, pattern: str = "[0-9A-Za-z]{1,16}") -> str:
        """These end up in URLs and file names, hence the pattern."""
        text = self.fields.get(field, b"").partition(b"\0")[0].decode("latin-1").strip()
        if not re.fullmatch(pattern, text):
            name = field.name.lower().replace("_", " ")
            raise InvalidEvidence(f"expected the report's {name}, found {text[:40]!a}")
        return text


def parse_unverified(report: bytes) -> Report:
    reader = Reader(report, "the report")
    parsed = _read(reader)
    if reader.remaining:
        raise InvalidEvidence(
            "the report has unsigned data after its signature: "
            f"expected {reader.position} bytes, found {len(report)}"
        )
    return parsed


def cut_to_length(buffer: bytes) -> bytes:
    """For a collector: some drivers count bytes that are not the report's."""
    reader = Reader(buffer, "the report")
    _read(reader)
    return buffer[: reader.position]


def _read(reader: Reader) -> Report:
    if reader.remaining > MAX_REPORT_BYTES:
        raise InvalidEvidence(f"the report is larger than {MAX_REPORT_BYTES >> 10} KiB")
    if reader.take(len(REQUEST_HEADER)) != REQUEST_HEADER:
        raise InvalidEvidence("the report does not begin with an SPDM 1.1 measurement request")
    nonce = reader.take(NONCE_SIZE)
    reader.take(1)  # certificate slot
    if reader.take(len(RESPONSE_HEADER)) != RESPONSE_HEADER:
        raise InvalidEvidence("the report holds no SPDM 1.1 measurement response")
    reader.take(2)  # response parameters
    count = reader.number(1)
    measurements = _measurements(reader.nested(3), count)
    reader.take(NONCE_SIZE)  # the GPU's own
    fields = _fields(reader.nested(2))
    signed = reader.data[: reader.position]
    r, s = (int.from_bytes(reader.take(SCALAR_SIZE), "big") for _ in range(2))
    return Report(nonce, measurements, fields, signed, r, s)


def _measurements(record: Reader, count: int) -> dict[int, bytes]:
    values = {}
    for _ in range(count):
        index, specification, block = record.number(1), record.number(1), record.nested(2)
        block.take(1)  # value type
        values[index - 1] = block.sized(2)
        if specification != DMTF_SPECIFICATION or block.remaining:
            raise InvalidEvidence(f"the report's block {index} is not a DMTF measurement")
    if record.remaining or len(values) != count:
        raise InvalidEvidence("the report's measurements do not match their count")
    return values


def _fields(opaque: Reader) -> dict[int, bytes]:
    fields: dict[int, bytes] = {}
    known = set(Field)
    while opaque.remaining:
        kind = opaque.number(2)
        if kind in fields and kind in known:
            raise InvalidEvidence(f"the report gives field {kind} twice")
        fields[kind] = opaque.sized(2)
    return fields
