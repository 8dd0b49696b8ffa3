"""Waiting out a plan's limits."""

import random
import time

import httpx2

PATIENCE_SECONDS = 300


class Patience:
    """One request's."""

    def __init__(self) -> None:
        self._end = time.monotonic() + PATIENCE_SECONDS

    def pause_after(self, refusal: httpx2.Response) -> float | None:
        """In seconds, or None if waiting will not help. Those refused together come back apart."""
        seconds = refusal.headers.get("retry-after", "")
        if refusal.status_code != 429 or not seconds.isdecimal():
            return None
        pause = float(seconds) + random.random() / 4
        return pause if time.monotonic() + pause < self._end else None
