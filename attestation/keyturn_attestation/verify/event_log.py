"""A TD's boot log (the ACPI table CCEL), in the TCG's crypto-agile format."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from keyturn_attestation.errors import InvalidEvidence, NotGiven
from keyturn_attestation.verify.reader import Reader

MAX_LOG_BYTES = 1 << 20
MAX_ALGORITHMS = 8
SIGNATURE = b"Spec ID Event03\0"
FILLER = b"\xff\0"  # what firmware leaves in the rest of the log's area
EV_NO_ACTION = 3
SHA384 = 0x000C
SHA384_SIZE = 48
REGISTERS = {1: "rtmr0", 2: "rtmr1", 3: "rtmr2", 4: "rtmr3"}  # 0 is MRTD, which no guest extends


class _Event(NamedTuple):
    register: str
    digest: bytes


def verify(log: bytes | None, registers: Mapping[str, str]) -> str:
    """This vouches for the events' digests and their order, not for their types or data."""
    if log is None:
        raise NotGiven("the event log was not given")
    events, _ = _parse(log)
    replayed = dict.fromkeys(REGISTERS.values(), bytes(SHA384_SIZE))
    for register, digest in events:
        replayed[register] = hashlib.sha384(replayed[register] + digest).digest()
    if differences := [
        f"{name}: expected {registers[name]} as in the quote, found {value.hex()}"
        for name, value in replayed.items()
        if value.hex() != registers[name]
    ]:
        raise InvalidEvidence("; ".join(differences))
    return f"{len(events)} events give all four RTMRs"


def trim(area: bytes) -> bytes:
    """The log without its filler. It takes parsing, since an event can end in such bytes."""
    _, length = _parse(area)
    return area[:length]


def _parse(log: bytes) -> tuple[list[_Event], int]:
    """The events that were measured, and the log's length."""
    if len(log) > MAX_LOG_BYTES:
        raise InvalidEvidence(f"the event log is larger than {MAX_LOG_BYTES >> 20} MiB")
    reader, events = Reader(log, "the event log"), []
    sizes = _read_header(reader)
    only_filler_from = len(log.rstrip(FILLER))
    while reader.position < only_filler_from:
        index, kind = reader.number(4), reader.number(4)
        digests = _read_digests(reader, sizes)
        reader.sized(4)
        if kind == EV_NO_ACTION:
            continue
        if index not in REGISTERS:
            raise InvalidEvidence(f"expected events for registers 1 to 4, found one for {index}")
        if SHA384 not in digests:
            raise InvalidEvidence("an event has no SHA-384 digest")
        events.append(_Event(REGISTERS[index], digests[SHA384]))
    return events, reader.position


def _read_header(reader: Reader) -> dict[int, int]:
    """Each algorithm's digest size. The first event gives them, in the older SHA-1 form."""
    _index, kind, _digest = reader.number(4), reader.number(4), reader.take(20)
    header = reader.nested(4)
    if kind != EV_NO_ACTION or header.take(len(SIGNATURE)) != SIGNATURE:
        raise InvalidEvidence("the event log does not start with a TCG header")
    header.take(8)  # platform class and versions
    if (count := header.number(4)) > MAX_ALGORITHMS:
        raise InvalidEvidence(f"expected at most {MAX_ALGORITHMS} hash algorithms, found {count}")
    sizes = {header.number(2): header.number(2) for _ in range(count)}
    if sizes.get(SHA384) != SHA384_SIZE:
        raise InvalidEvidence("the event log does not use SHA-384")
    return sizes


def _read_digests(reader: Reader, sizes: Mapping[int, int]) -> dict[int, bytes]:
    digests: dict[int, bytes] = {}
    for _ in range(reader.number(4)):
        if (algorithm := reader.number(2)) not in sizes or algorithm in digests:
            raise InvalidEvidence(f"an event has a stray digest, of algorithm {algorithm:#06x}")
        digests[algorithm] = reader.take(sizes[algorithm])
    return digests
