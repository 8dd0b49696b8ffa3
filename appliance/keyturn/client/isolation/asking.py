"""Greedy chat requests with log-probabilities, within whatever the plan allows."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx2
from pydantic import BaseModel, ValidationError

from keyturn.client.http import api_error, reaching
from keyturn.client.isolation.answers import LISTED, Answer, Candidate, Position
from keyturn.client.isolation.callers import QUESTION, Ask
from keyturn.client.probing.patience import Patience
from keyturn.errors import ApiError, KeyturnError, explain

UNKNOWN = -9999  # OpenAI's stand-in for a log-probability that is not finite


class _Token(BaseModel):
    token: str
    logprob: float | None  # JSON has no NaN


class _Position(_Token):
    top_logprobs: list[_Token]


class _Logprobs(BaseModel):
    content: list[_Position]


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message
    logprobs: _Logprobs


class _Details(BaseModel):
    cached_tokens: int


class _Usage(BaseModel):
    prompt_tokens_details: _Details


class _Reply(BaseModel):
    choices: tuple[_Choice]
    usage: _Usage


class Asker:
    def __init__(self, http: httpx2.Client) -> None:
        self._http, self._given_up = http, threading.Event()
        self.held_back = False  # whether a plan has kept requests from running together

    def ask(self, ask: Ask) -> Answer:
        body = {
            "model": ask.caller.model,
            "messages": [
                {"role": "system", "content": ask.system},
                {"role": "user", "content": QUESTION},
            ],
            "max_tokens": ask.tokens,
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": LISTED,
            "cache_salt": ask.salt,
        }
        headers = {"authorization": f"Bearer {ask.caller.token}"}
        patience = Patience()
        while True:
            with reaching(str(self._http.base_url)):
                reply = self._http.post("/v1/chat/completions", json=body, headers=headers)
            if reply.status_code == 200:
                return _parse(reply.content)
            pause = patience.pause_after(reply)
            if pause is None or self._given_up.wait(pause):
                raise api_error(reply.status_code, reply.content)
            self.held_back = True

    def together(self, asks: Sequence[Ask]) -> list[Answer]:
        """All at once. An error is an answer too, since a fault in isolation can cause one."""
        pool = ThreadPoolExecutor(len(asks))
        try:
            return list(pool.map(self._attempt, asks))
        except BaseException:
            self._given_up.set()
            raise
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for the answers

    def _attempt(self, ask: Ask) -> Answer:
        try:
            return self.ask(ask)
        except ApiError as error:
            return Answer(error=error)


def _parse(content: bytes) -> Answer:
    try:
        reply = _Reply.model_validate_json(content)
    except ValidationError as error:
        raise KeyturnError(f"cannot read the appliance's answer: {explain(error)}") from None
    (choice,) = reply.choices
    positions = [
        Position(each.token, [_candidate(token) for token in each.top_logprobs])
        for each in choice.logprobs.content
    ]
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return Answer(choice.message.content or "", positions, cached)


def _candidate(token: _Token) -> Candidate:
    if token.logprob is None or token.logprob <= UNKNOWN:
        return Candidate(token.token, math.nan)
    return Candidate(token.token, token.logprob)
