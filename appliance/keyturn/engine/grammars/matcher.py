"""The engine's end of the processes that match grammars. Nothing that they do can raise here."""

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import Self

from keyturn.engine.grammars.spec import Setup
from keyturn.memory_files import memory_file

STARTED, MASK, REFUSED = b"S", b"M", b"R"
TOO_COSTLY = "it takes too much time or memory"


class Nursery:
    """Starts with the first grammar, and again if it has died."""

    def __init__(self, setup: Callable[[], Setup]) -> None:
        self._setup = setup
        self.process: subprocess.Popen[bytes] | None = None

    def match(self, spec: str, ends: Set[int]) -> Matcher:
        """`ends` are the tokens that end the answer, and so may follow only a whole one."""
        if self.process is None or self.process.poll() is not None:
            self._start()
        ours, theirs = _pair()
        with theirs, _file(f"{json.dumps(list(ends))}\n{spec}") as order:
            socket.send_fds(self._orders, [b"."], [theirs.fileno(), order])
        return Matcher(ours, self._mask_bytes)

    def close(self) -> None:
        if self.process:
            self._orders.close()
            self.process.wait()

    def _start(self) -> None:
        self.close()
        setup = self._setup()
        self._mask_bytes = -(-setup.size // 32) * 4
        self._orders, theirs = _pair()
        with theirs, _file(setup.dumps()) as source:
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.matching", str(theirs.fileno())],
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )


class Matcher:
    def __init__(self, line: socket.socket | None, mask_bytes: int) -> None:
        self._line, self._mask_bytes = line, mask_bytes
        self.started = False  # until then, a refusal is no fault of the grammar's
        self.mask: bytes | None = None  # a bit for each token that may come next
        self.refusal: str | None = None

    @classmethod
    def unstarted(cls) -> Self:
        """Opens no file, since there may be none to spare."""
        matcher = cls(None, 0)
        matcher.refusal = "no matcher could be started"
        return matcher

    def has_answered(self, wait: float = 0) -> bool:
        while self._line and self.mask is None and self.refusal is None:
            poller = select.poll()
            poller.register(self._line, select.POLLIN)
            if not poller.poll(wait * 1000):
                return False
            answer = b""
            with suppress(OSError):
                answer = self._line.recv(self._mask_bytes + 4096)
            if answer == STARTED and not self.started:
                self.started = True
            elif answer.startswith(MASK) and len(answer) == 1 + self._mask_bytes:
                self.mask = answer[1:]
            else:
                cause = answer[1:] if answer.startswith(REFUSED) else b""
                self.refusal = cause.decode(errors="replace") or TOO_COSTLY
        return True

    def advance(self, token: int) -> None:
        assert self._line
        self.mask = None
        with suppress(OSError):  # its silence will tell
            self._line.send(token.to_bytes(4))

    def close(self) -> None:
        if self._line:
            self._line.close()


def read_all(file: int) -> str:
    return os.pread(file, os.fstat(file).st_size, 0).decode()


def _pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


@contextmanager
def _file(text: str) -> Iterator[int]:
    """In memory. Unlike a pipe, it takes any amount with no reader to wait for."""
    with os.fdopen(memory_file(), "wb") as file:
        file.write(text.encode())
        file.flush()
        yield file.fileno()
