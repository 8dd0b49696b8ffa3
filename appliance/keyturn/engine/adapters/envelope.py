"""An adapter's encrypted file: a salt, a label, and then the upload as it came, in chunks.

The key follows from the storage key, the tenant, the name, the serial number and the salt. The
record holds the whole file's SHA-256, so not even a holder of the storage key can swap it.
"""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from itertools import count
from typing import BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from keyturn_attestation.claims import Document

MAGIC = b"keyturn adapter v1\n"
SALT_BYTES = 32
TAG_BYTES = 16
LABEL_BYTES = 512
CHUNK_BYTES = 1 << 20
PADDED_TO = 4096  # hides the lengths of names


class Damaged(Exception):
    """Altered, cut short, or another file than was asked for."""


class Label(Document):
    name: str
    model: str  # the SHA-256 of the statement's model digest
    created: int
    rank: int
    weights: int
    size: int


@dataclass(frozen=True)
class Address:
    storage_key: bytes = field(repr=False)
    tenant: str
    name_id: str
    serial: int

    def cipher(self, salt: bytes) -> AESGCM:
        place = f"{self.tenant} {self.name_id} {self.serial}".encode()
        return AESGCM(hmac.digest(self.storage_key, MAGIC + salt + place, "sha256"))


class Writer:
    def __init__(self, file: BinaryIO, address: Address, label: Label) -> None:
        salt = secrets.token_bytes(SALT_BYTES)
        self._file, self._cipher, self._nonces = file, address.cipher(salt), count()
        self._hash, self._buffer = hashlib.sha256(MAGIC + salt), bytearray()
        file.write(MAGIC + salt)
        self._seal(label.model_dump_json().encode().ljust(LABEL_BYTES))

    def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= CHUNK_BYTES:
            self._seal(bytes(self._buffer[:CHUNK_BYTES]))
            del self._buffer[:CHUNK_BYTES]

    def finish(self) -> str:
        """Gives the file's digest."""
        if self._buffer:
            self._seal(bytes(self._buffer) + bytes(-len(self._buffer) % PADDED_TO))
        return self._hash.hexdigest()

    def _seal(self, plain: bytes) -> None:
        sealed = self._cipher.encrypt(next(self._nonces).to_bytes(12), plain, None)
        self._hash.update(sealed)
        self._file.write(sealed)


class Reader:
    def __init__(self, file: BinaryIO, address: Address, digest: str) -> None:
        self._file, self._digest = file, digest
        self._hash, self._nonces = hashlib.sha256(), count()
        if self._read(len(MAGIC)) != MAGIC:
            raise Damaged
        self._cipher = address.cipher(self._read(SALT_BYTES))
        try:
            self.label = Label.model_validate_json(self._open(LABEL_BYTES))
        except ValueError:
            raise Damaged from None
        self._left = self.label.size

    def chunk(self) -> bytes:
        """The next, or nothing at the end. The last comes only if the whole file is right."""
        if self._left <= 0:
            return b""
        plain = self._open(CHUNK_BYTES)[: self._left]
        self._left -= len(plain)
        # An empty chunk would pass for the end, with the digest unchecked.
        if not plain or (self._left <= 0 and self._hash.hexdigest() != self._digest):
            raise Damaged
        return plain

    def close(self) -> None:
        self._file.close()

    def _open(self, size: int) -> bytes:
        sealed = self._read(size + TAG_BYTES)
        try:
            return self._cipher.decrypt(next(self._nonces).to_bytes(12), sealed, None)
        except InvalidTag:
            raise Damaged from None

    def _read(self, size: int) -> bytes:
        data = self._file.read(size) or b""
        self._hash.update(data)
        return data
