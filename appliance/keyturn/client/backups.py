"""The operator's side of backup and restore. Both stream, since adapters make the file large."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import httpx2

from keyturn.client.line import answer_of
from keyturn.client.operator import Console
from keyturn.errors import ApiError, InputError
from keyturn.files import write_chunks
from keyturn.protocol.backup import (
    CHUNK,
    MEDIA_TYPE,
    BackupArguments,
    RestoreArguments,
    Restored,
    unpack,
)

PATIENCE = httpx2.Timeout(3600, connect=10)  # years of usage take minutes to copy or merge


def back_up(console: Console, path: Path, *, replace: bool) -> None:
    """The file appears only once all of it has arrived whole."""
    order = console.sign("backup", BackupArguments())
    with console.line.open("GET", "/v1/operator/backup", None, order, timeout=PATIENCE) as response:
        write_chunks(path, _checked(response.iter_bytes()), replace=replace)


def inspect(path: Path) -> RestoreArguments:
    """What the operator will sign for."""
    digest, size = hashlib.sha256(), 0
    try:
        for chunk in _checked(_read(path)):
            digest.update(chunk)
            size += len(chunk)
    except ApiError as error:
        raise InputError(f"{path}: {error}") from None
    return RestoreArguments(sha256=digest.hexdigest(), size=size)


def restore(console: Console, path: Path, inspected: RestoreArguments) -> Restored:
    order = console.sign("restore", inspected)
    headers = {"content-type": MEDIA_TYPE}
    with console.line.open(
        "POST", "/v1/operator/restore", _read(path), order, headers, PATIENCE
    ) as response:
        return answer_of(response.read(), Restored)


def _read(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(partial(file.read, CHUNK), b"")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _checked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The same chunks, and then an error unless they make a whole backup."""
    passed: list[bytes] = []

    def tapped() -> Iterator[bytes]:
        for chunk in chunks:
            passed.append(chunk)
            yield chunk

    for member in unpack(tapped()):
        for _ in chain(member.chunks, [b""]):
            yield from passed
            passed.clear()
    yield from passed
