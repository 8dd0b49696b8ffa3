"""Slow work on the disk, kept off the one thread that serves every request."""

from collections.abc import Callable

import gevent


def aside[Result](work: Callable[[], Result]) -> Result:
    """Only the calling greenlet waits. `work` must not use the state's own connection."""

    def attempt() -> tuple[Result] | Exception:
        try:
            return (work(),)
        except Exception as error:  # gevent would print it
            return error

    outcome: tuple[Result] | Exception = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome[0]
