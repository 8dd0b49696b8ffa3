"""A backup: a plain tar of `keyturn-backup`, `state.db`, `adapters/TENANT_ID/FILE` and `sha256`.

The first holds the format's version, and the last the digest of all the bytes before its header.
"""

import hashlib
import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from pydantic import Field

from keyturn.errors import ApiError
from keyturn.protocol import holdings
from keyturn_attestation.claims import Document

VERSION = 1
STATE = "state.db"
# No freer than this: through a folder that the host has made a link, `x.pth` could become code.
ADAPTER = re.compile(f"adapters/[0-9a-f]{{64}}/{holdings.FILE.pattern}")
MEDIA_TYPE = "application/x-tar"
CHUNK = 1 << 18

_FIRST, _LAST = "keyturn-backup", "sha256"
_BLOCK = tarfile.BLOCKSIZE
_END = bytes(2 * _BLOCK)


class BackupArguments(Document):
    pass


class RestoreArguments(Document):
    """The order's signature thus covers every byte that is restored."""

    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(ge=0)


class Restored(Document):
    returned: list[str]  # tenants that the appliance did not have
    left_out: list[str]  # those whose name or key is now another tenant's
    adapter_files: int


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    chunks: Iterable[bytes]

    @classmethod
    def of(cls, name: str, content: bytes) -> Member:
        return cls(name, len(content), [content])


def invalid_backup(cause: str) -> ApiError:
    return ApiError(400, "invalid_backup", f"This is no usable backup: {cause}.")


def pack(members: Iterable[Member]) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for member in chain([Member.of(_FIRST, b"%d\n" % VERSION)], members):
        for chunk in _framed(member):
            digest.update(chunk)
            yield chunk
    yield _ending(digest.hexdigest())


def unpack(chunks: Iterable[bytes]) -> Iterator[Member]:
    """The state, then the adapters' files. Trust none of it until this has come to its end."""
    source = _Source(chunks)
    first = source.header(otherwise="it does not begin as `keyturn operator backup` writes one")
    if first.name != _FIRST or first.size > _BLOCK:
        raise invalid_backup("it is some other archive")
    if b"".join(source.content(first.size)) != b"%d\n" % VERSION:
        raise invalid_backup("its format is from a later release")
    has_state = False
    while True:
        ending, header = _ending(source.digest.hexdigest()), source.header()
        if header.name == _LAST and has_state:
            break
        if not (ADAPTER.fullmatch(header.name) if has_state else header.name == STATE):
            raise invalid_backup("it holds a file that does not belong")
        yield Member(header.name, header.size, content := source.content(header.size))
        for _ in content:  # what the caller has skipped
            pass
        has_state = True
    if source.read(len(ending) - _BLOCK) != ending[_BLOCK:] or source.has_more():
        raise invalid_backup("it is damaged")


def _framed(member: Member) -> Iterator[bytes]:
    header = tarfile.TarInfo(member.name)
    header.size, header.mode = member.size, 0o600
    yield header.tobuf(tarfile.GNU_FORMAT)
    yield from member.chunks
    if padding := -member.size % _BLOCK:
        yield bytes(padding)


def _ending(digest: str) -> bytes:
    return b"".join(_framed(Member.of(_LAST, f"{digest}\n".encode()))) + _END


class _Source:
    """tarfile's own reader would take links and any extension, and miss a cut between files."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._pending = filter(None, chunks), bytearray()
        self.digest = hashlib.sha256()

    def header(self, otherwise: str = "it is damaged") -> tarfile.TarInfo:
        try:
            header = self._block()
            if header.type == tarfile.GNUTYPE_LONGNAME and 0 < header.size <= _BLOCK:
                name = b"".join(self.content(header.size)).rstrip(b"\0")
                header = self._block()
                header.name = name.decode("ascii", "replace")
        except tarfile.HeaderError:
            raise invalid_backup(otherwise) from None
        if header.type != tarfile.REGTYPE or header.size < 0:
            raise invalid_backup(otherwise)
        return header

    def content(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, CHUNK):
            yield self.read(min(CHUNK, size - start))
        self.read(-size % _BLOCK)

    def read(self, size: int) -> bytes:
        while len(self._pending) < size:
            if not (chunk := next(self._chunks, b"")):
                raise invalid_backup("it is cut short")
            self._pending += chunk
        data = bytes(self._pending[:size])
        del self._pending[:size]
        self.digest.update(data)
        return data

    def has_more(self) -> bool:
        return bool(self._pending or next(self._chunks, b""))

    def _block(self) -> tarfile.TarInfo:
        return tarfile.TarInfo.frombuf(self.read(_BLOCK), "ascii", "replace")
