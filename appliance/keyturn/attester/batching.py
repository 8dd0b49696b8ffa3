"""Challenges that arrive while the hardware is busy share its next pair of reports."""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future

from keyturn_attestation.evidence import Evidence, Hardware, collect


class Batcher:
    def __init__(self, statement: Callable[[bytes], str], hardware: Hardware) -> None:
        self._statement, self._hardware = statement, hardware
        self._waiting: dict[bytes, list[tuple[bytes, Future[Evidence]]]] = defaultdict(list)
        self._queue_lock, self._hardware_lock = threading.Lock(), threading.Lock()

    def answer(self, tls_certificate: bytes, challenge: bytes) -> Evidence:
        mine: Future[Evidence] = Future()
        with self._queue_lock:
            self._waiting[tls_certificate].append((challenge, mine))
            leads = len(self._waiting[tls_certificate]) == 1
        if leads:
            with self._hardware_lock:
                self._answer_all(tls_certificate)
        return mine.result()

    def _answer_all(self, tls_certificate: bytes) -> None:
        with self._queue_lock:
            challenges, futures = zip(*self._waiting.pop(tls_certificate), strict=True)
        try:
            answers = collect(self._hardware, self._statement(tls_certificate), challenges)
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, evidence in zip(futures, answers, strict=True):
                future.set_result(evidence)
