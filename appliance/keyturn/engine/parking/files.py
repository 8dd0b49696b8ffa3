"""Parked blocks on the host's disk, which may fill up, lose, alter or swap any file."""

import hmac
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from keyturn.runtime import PARKED_PREFIX

NAME_BYTES = 12
TAG_BYTES = 16


class Files:
    """A file's random name is its nonce, so it opens under no other name. Its key follows from
    the tenant's working key at each use, and so is gone when that is."""

    def __init__(self, parent: Path, key_of: Callable[[str], bytes | None]) -> None:
        self._key_of = key_of
        self.folder = parent.resolve() / f"{PARKED_PREFIX}{secrets.token_hex(8)}"

    def write(self, handle: str, name: bytes, data: memoryview) -> bool:
        if not (cipher := self._cipher(handle)):
            return False
        sealed = np.empty(data.nbytes + TAG_BYTES, np.uint8).data
        cipher.encrypt_into(name, data, None, sealed)  # `encrypt` would hold the interpreter's lock
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with (self.folder / name.hex()).open("xb") as file:
                file.write(sealed)
        except OSError:
            self.delete(name)
            return False
        return True

    def read(self, handle: str, name: bytes, into: memoryview) -> bool:
        if not (cipher := self._cipher(handle)):
            return False
        try:
            # Opening a pipe in the file's place would otherwise wait for ever.
            file = os.open(self.folder / name.hex(), os.O_RDONLY | os.O_NONBLOCK)
            try:
                sealed = os.pread(file, into.nbytes + TAG_BYTES, 0)
            finally:
                os.close(file)
            cipher.decrypt_into(name, sealed, None, into)
        except OSError, InvalidTag, ValueError:
            return False
        return True

    def delete(self, name: bytes) -> None:
        with suppress(OSError):
            (self.folder / name.hex()).unlink()

    def _cipher(self, handle: str) -> AESGCM | None:
        key = self._key_of(handle)
        return AESGCM(hmac.digest(key, b"keyturn parking v1", "sha256")) if key else None
