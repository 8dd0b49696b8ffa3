"""Challenges that arrive while the hardware is busy share its next round of reports."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from keyturn_attestation.evidence import Evidence, answer


class Batcher:
    """`collect` gets a Merkle root. It needs no trust: each client checks its own path."""

    def __init__(self, collect: Callable[[bytes], Evidence]) -> None:
        self._collect = collect
        self._waiting: list[tuple[bytes, Future[Evidence]]] = []
        self._queue_lock, self._hardware_lock = threading.Lock(), threading.Lock()

    def answer(self, challenge: bytes) -> Evidence:
        mine: Future[Evidence] = Future()
        with self._queue_lock:
            self._waiting.append((challenge, mine))
            leads = len(self._waiting) == 1
        if leads:
            with self._hardware_lock:
                self._answer_all()
        return mine.result()

    def _answer_all(self) -> None:
        with self._queue_lock:
            challenges, futures = zip(*self._waiting, strict=True)
            self._waiting = []
        try:
            answers = answer(challenges, self._collect)
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, evidence in zip(futures, answers, strict=True):
                future.set_result(evidence)
