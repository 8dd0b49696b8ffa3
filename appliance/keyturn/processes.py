"""For commands that run other processes until they are told to stop."""

import ctypes
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1

log = logging.getLogger("keyturn")


def die_with_parent() -> Callable[[], object]:
    """A `preexec_fn`."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


class Stop:
    """Notes a signal, to be acted on between two steps.

    An exception raised in the handler could be lost in a finaliser, or leave a lock held.
    """

    def __init__(self) -> None:
        self.asked = False
        self._interrupting = False
        for stop in STOP_SIGNALS:
            if stop == signal.SIGTERM or signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
                signal.signal(stop, self._note)

    def exit_if_asked(self) -> None:
        if self.asked:
            log.info("stopping")
            sys.exit(0)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """For a long step that has started no process, such as a download."""
        self._interrupting = True
        try:
            self.exit_if_asked()
            yield
        finally:
            self._interrupting = False
        self.exit_if_asked()

    def _note(self, *_: object) -> None:
        self.asked = True
        if self._interrupting:
            sys.exit(0)
