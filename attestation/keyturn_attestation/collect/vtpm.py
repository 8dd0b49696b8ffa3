"""The vTPM of an Azure confidential VM, by commands in part 3 of the TPM Library specification."""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.verify import azure, tpm
from keyturn_attestation.verify.reader import Reader

REPORT_INDEX = 0x01400001
ATTESTATION_KEY = 0x81000003
OWNER, ENDORSEMENT = 0x40000001, 0x4000000B
NO_SESSIONS, SESSIONS = 0x8001, 0x8002
EMPTY_PASSWORD = struct.pack(">IIHBH", 9, 0x40000009, 0, 0, 0)
RSASSA_SHA256 = struct.pack(">HH", 0x0014, tpm.SHA256)
# TPMT_PUBLIC: RSA-2048 that never leaves the TPM, and signs only what the TPM itself has made.
KEY_TEMPLATE = struct.pack(
    ">HHIHH4sHIH", 0x01, tpm.SHA256, 0x50472, 0, 0x10, RSASSA_SHA256, 2048, 0, 0
)
HEADER = struct.Struct(">HII")  # tag, size, and the command or response code

MAX_RESPONSE_BYTES = 4096
NV_BYTES_PER_READ = 1024
PCRS = range(24)
PCRS_PER_READ = 8
ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.01

BUSY = {0x908, 0x90A, 0x922}  # TPM_RC_YIELDED, TPM_RC_TESTING and TPM_RC_RETRY
NO_SUCH_HANDLE = 0x18B
CAUSES = {
    0x100: "it has not been started",
    0x101: "it is in failure mode",
    0x14A: "the paravisor has written no report",
    NO_SUCH_HANDLE: "it lacks what Azure's paravisor puts there",
    0x1D5: "the nonce is too long",
    0x921: "it is locked out",
    0x98E: "a password has been set",
    0x9A2: "a password has been set",
} | dict.fromkeys(BUSY, "it stays busy")


class Command(IntEnum):
    EVICT_CONTROL = 0x120
    CREATE_PRIMARY = 0x131
    NV_READ = 0x14E
    QUOTE = 0x158
    NV_READ_PUBLIC = 0x169
    PCR_READ = 0x17E


class SignedQuote(NamedTuple):
    quote: bytes
    signature: bytes
    pcrs: list[bytes]


class _NotThere(CollectionFailed):
    """The machine has no TPM, or another kind."""


@dataclass(frozen=True)
class Vtpm:
    """Each call opens the device for itself, so threads may share one of these."""

    device: Path = Path("/dev/tpmrm0")

    def is_azure_snp(self) -> bool:
        """Raises CollectionFailed if there is a TPM that cannot be asked."""
        try:
            with self._open() as device:
                stored = _read_report(device)
        except _NotThere:
            return False
        try:
            azure.parse_unverified(stored)
        except InvalidEvidence:
            return False
        return True

    def hcl_report(self) -> bytes:
        """Do not cache it: a read makes OpenHCL renew it, with the host's current TCB."""
        with self._open() as device:
            for _ in range(ATTEMPTS):  # another process's read can renew it between our chunks
                if azure.parse_unverified(report := _read_report(device)).is_consistent:
                    return report
        raise CollectionFailed("the vTPM's SEV-SNP report does not match the claims beside it")

    def quote(self, nonce: bytes) -> SignedQuote:
        request = len(nonce).to_bytes(2, "big") + nonce + RSASSA_SHA256 + _selection(PCRS)
        with self._open() as device:
            for _ in range(ATTEMPTS):  # a PCR can be extended between the quote and our reading
                answer = _call(device, Command.QUOTE, [ATTESTATION_KEY], request, password=True)
                quote, _scheme, signature = answer.sized(2), answer.take(4), answer.sized(2)
                if tpm.parse_unverified(quote).covers(pcrs := _read_pcrs(device)):
                    return SignedQuote(quote, signature, pcrs)
        raise CollectionFailed(f"the vTPM's PCRs changed during each of {ATTEMPTS} quotes")

    def create_key(self) -> bytes:
        """What the paravisor does, for a simulated one over a blank TPM. Gives the modulus."""
        request = struct.pack(">H4xH", 4, len(KEY_TEMPLATE)) + KEY_TEMPLATE + bytes(6)
        with self._open() as device:
            answer = _send(device, Command.CREATE_PRIMARY, [ENDORSEMENT], request, password=True)
            handle, public = answer.number(4), answer.nested(4).sized(2)
            kept_as = ATTESTATION_KEY.to_bytes(4)
            _call(device, Command.EVICT_CONTROL, [OWNER, handle], kept_as, password=True)
        return public[-256:]

    @contextmanager
    def _open(self) -> Iterator[int]:
        try:
            device = os.open(self.device, os.O_RDWR | os.O_NOCTTY)
            try:
                yield device
            finally:
                os.close(device)
        except FileNotFoundError:
            raise _NotThere(f"there is no TPM at {self.device}") from None
        except OSError as error:
            raise CollectionFailed(f"cannot use {self.device}: {error.strerror}") from None
        except InvalidEvidence as error:
            raise CollectionFailed(f"cannot use {self.device}: {error}") from None


def _read_report(device: int) -> bytes:
    public = _call(device, Command.NV_READ_PUBLIC, [REPORT_INDEX]).sized(2)
    size = int.from_bytes(public[-2:], "big")
    stored = b""
    for offset in range(0, size, NV_BYTES_PER_READ):
        span = struct.pack(">HH", min(NV_BYTES_PER_READ, size - offset), offset)
        answer = _call(device, Command.NV_READ, [OWNER, REPORT_INDEX], span, password=True)
        stored += answer.sized(2)
    return azure.without_padding(stored)


def _read_pcrs(device: int) -> list[bytes]:
    pcrs: list[bytes] = []
    for first in PCRS[::PCRS_PER_READ]:
        wanted = range(first, first + PCRS_PER_READ)
        answer = _call(device, Command.PCR_READ, [], _selection(wanted))
        answer.take(4)  # the update counter, which leaves some PCRs out
        if tpm.read_selection(answer) != list(wanted):
            raise CollectionFailed("the vTPM lacks PCRs of the SHA-256 bank")
        pcrs += [answer.sized(2) for _ in range(answer.number(4))]
    return pcrs


def _selection(pcrs: range) -> bytes:
    bits = sum(1 << pcr for pcr in pcrs)
    return struct.pack(">IHB", 1, tpm.SHA256, 3) + bits.to_bytes(3, "little")


def _call(
    device: int, command: Command, handles: list[int], request: bytes = b"", password: bool = False
) -> Reader:
    """The response's parameters."""
    answer = _send(device, command, handles, request, password)
    return answer.nested(4) if password else answer


def _send(
    device: int, command: Command, handles: list[int], request: bytes, password: bool
) -> Reader:
    body = struct.pack(f">{len(handles)}I", *handles) + EMPTY_PASSWORD * password + request
    header = HEADER.pack(SESSIONS if password else NO_SESSIONS, HEADER.size + len(body), command)
    for attempt in range(ATTEMPTS):
        os.write(device, header + body)
        answer = Reader(os.read(device, MAX_RESPONSE_BYTES), "the TPM's answer", "big")
        *_, code = HEADER.unpack(answer.take(HEADER.size))
        if not code:
            return answer
        if code not in BUSY:
            break
        time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
    failure = _NotThere if code == NO_SUCH_HANDLE else CollectionFailed
    subject = f"{command.name} of {handles[-1]:#010x}" if handles else command.name
    raise failure(f"the TPM refused {subject}: {CAUSES.get(code, 'an error')} (code {code:#x})")
