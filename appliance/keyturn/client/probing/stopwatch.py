"""Streamed chat requests, and when their tokens arrive."""

import time
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

import httpx2
from pydantic import BaseModel, ValidationError

from keyturn.client.http import api_error, reaching
from keyturn.client.probing.crowd import Guest
from keyturn.client.probing.patience import Patience
from keyturn.errors import KeyturnError

QUESTION = {"role": "user", "content": "Go on."}
# A letter or sign in the common vocabularies. Forcing it keeps a stream from ending by itself.
PLAIN_TOKEN = "65"


class _Details(BaseModel):
    cached_tokens: int


class _Usage(BaseModel):
    prompt_tokens: int
    prompt_tokens_details: _Details


class _Event(BaseModel):
    choices: list[object]
    usage: _Usage | None = None


class Answer(NamedTuple):
    ms: float  # until the first token
    prompt_tokens: int
    cached_tokens: int


class Stopwatch:
    def __init__(self, http: httpx2.Client, model: str) -> None:
        self._http, self._model = http, model

    def ask(self, guest: Guest, system: str) -> Answer:
        messages = [{"role": "system", "content": system}, QUESTION]
        events = list(
            self._events(
                guest, messages=messages, max_tokens=1, stream_options={"include_usage": True}
            )
        )
        if not (events and (usage := events[-1][1].usage)):
            raise KeyturnError("an answer ended without its usage")
        # The event that names the role may come early. The last with a choice has the one token.
        ms = max(ms for ms, event in events if event.choices)
        return Answer(ms, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)

    def stream(self, guest: Guest) -> Generator[float]:
        """The time in ms of each token of an answer that lasts until this is closed."""
        for ms, _ in self._events(guest, messages=[QUESTION], logit_bias={PLAIN_TOKEN: 100}):
            yield ms

    def wait(self, ms: float) -> None:
        time.sleep(ms / 1000)

    def _events(self, guest: Guest, **fields: object) -> Generator[tuple[float, _Event]]:
        body = {"model": self._model, "stream": True, "temperature": 0, **fields}
        headers = {"authorization": f"Bearer {guest.token}"}
        post = partial(
            self._http.stream, "POST", "/v1/chat/completions", json=body, headers=headers
        )
        patience = Patience()
        while True:
            start = time.perf_counter()  # the wait for a plan's limit is not timed
            with reaching(str(self._http.base_url)), post() as reply:
                if reply.status_code == 200:
                    for line in reply.iter_lines():
                        ms, data = 1000 * (time.perf_counter() - start), line.removeprefix("data: ")
                        if data and data != "[DONE]":
                            yield ms, _parse(data)
                    return
                if (pause := patience.pause_after(reply)) is None:
                    raise api_error(reply.status_code, reply.read())
            time.sleep(pause)


def _parse(data: str) -> _Event:
    try:
        return _Event.model_validate_json(data)
    except ValidationError:
        raise api_error(200, data.encode()) from None
