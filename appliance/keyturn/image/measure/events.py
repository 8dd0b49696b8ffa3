"""What PCRs and RTMRs have in common: each is a chain of the digests of boot events."""

import hashlib
from collections.abc import Iterable

SEPARATOR = bytes(4)
CALLING_BOOT_OPTION = b"Calling EFI Application from Boot Option"


def replay(algorithm: str, events: Iterable[bytes]) -> str:
    """The register's value once the digest of each event has extended it."""
    register = bytes(hashlib.new(algorithm).digest_size)
    for event in events:
        digest = hashlib.new(algorithm, event).digest()
        register = hashlib.new(algorithm, register + digest).digest()
    return register.hex()


def uefi_string(text: str) -> bytes:
    return f"{text}\0".encode("utf-16-le")
