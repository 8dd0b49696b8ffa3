"""SEV-SNP reports and TDX quotes, through the kernel's configfs-tsm (Linux 6.7 and later)."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import UUID

from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.verify.certificates import read_certificates
from keyturn_attestation.verify.reader import Reader

REPORTS = "sys/kernel/config/tsm/report"
LENT_REQUEST = "keyturn"  # a new request's files are root's, so root may make one for another user
EVENT_LOG = "sys/firmware/acpi/tables/data/CCEL"
PROVIDERS = {"snp": "sev_guest", "tdx": "tdx_guest"}
LEAF_GUIDS = {
    "vcek": UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes,
    "vlek": UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1").bytes,
}
# Hosts throttle requests, and TDX refuses one while an earlier one is in flight.
BUSY = (errno.EBUSY, errno.EAGAIN)
PAUSES = (0.25, 0.5, 1, 2, 4, 8)
ADVICE = {
    errno.ENOENT: "use Linux 6.7 or later, and run `mount -t configfs none /sys/kernel/config`",
    errno.ENXIO: "run `modprobe sev-guest` or `modprobe tdx-guest`",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "run as root"),
    errno.EROFS: "mount /sys/kernel/config for writing",
    **dict.fromkeys(BUSY, "the host keeps throttling reports"),
    **dict.fromkeys((errno.EIO, errno.ETIMEDOUT), "on TDX, the host must run a quote service"),
}


def probe(root: Path, platform: str) -> str:
    """Whether this process may ask for reports. It asks for none."""
    with _request(root, platform):
        return f"configfs-tsm, from {PROVIDERS[platform]}"


def report(root: Path, platform: str, report_data: bytes) -> tuple[bytes, bytes]:
    """The report, and on SEV-SNP the host's table of certificates."""
    with _request(root, platform) as request:
        writes = {"inblob": report_data}
        if platform == "snp":  # the default of 0 fails under an SVSM
            writes["privlevel"] = (request / "privlevel_floor").read_bytes()
        before = int((request / "generation").read_bytes())
        for name, value in writes.items():
            (request / name).write_bytes(value)
        signed = _read_when_free(request / "outblob")
        table = _read_when_free(request / "auxblob") if platform == "snp" else b""
        if int((request / "generation").read_bytes()) != before + len(writes):
            raise CollectionFailed("another process wrote to this request for a report")
    if not signed:  # as older kernels tell of a failed quote
        raise CollectionFailed(f"configfs-tsm gave an empty report; {ADVICE[errno.EIO]}")
    return signed, table


def host_certificate(table: bytes, signer: str) -> list[bytes]:
    """The VCEK or VLEK, if the host gave one. Its other entries, the root above all, are unread."""
    entries = Reader(table, "the host's table of certificates")
    with suppress(InvalidEvidence):
        while any(guid := entries.take(16)):
            offset, length = entries.number(4), entries.number(4)
            if guid == LEAF_GUIDS[signer]:
                return read_certificates(table[offset : offset + length])[:1]
    return []


def event_log(root: Path) -> bytes:
    """The CCEL, filler and all."""
    try:
        return (root / EVENT_LOG).read_bytes()
    except FileNotFoundError:
        advice = "the VM's firmware must keep an event log, as OVMF does for TDX"
        raise CollectionFailed(f"there is no {root / EVENT_LOG}: {advice}") from None
    except OSError as error:
        raise _failure(root / EVENT_LOG, error) from None


@contextmanager
def _request(root: Path, platform: str) -> Iterator[Path]:
    try:
        with ExitStack() as stack:
            if not (request := root / REPORTS / LENT_REQUEST).exists():
                request = request.with_name(f"keyturn-{os.urandom(8).hex()}")
                request.mkdir()
                stack.callback(request.rmdir)
            provider = (request / "provider").read_bytes().decode().strip()
            if provider != PROVIDERS[platform]:
                expected = PROVIDERS[platform]
                raise CollectionFailed(f"expected reports from {expected}, found {provider}")
            yield request
    except OSError as error:
        raise _failure(root / REPORTS, error) from None


def _read_when_free(blob: Path) -> bytes:
    for pause in PAUSES:
        try:
            return blob.read_bytes()
        except OSError as error:
            if error.errno not in BUSY:
                raise
        time.sleep(pause)
    return blob.read_bytes()


def _failure(path: Path, error: OSError) -> CollectionFailed:
    advice = ADVICE.get(error.errno or 0, "see the kernel's log")
    return CollectionFailed(f"cannot use {path} ({error.strerror}): {advice}")
