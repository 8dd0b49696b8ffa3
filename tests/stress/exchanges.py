"""One request, and everything that its sender saw of it."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

import httpx2

from tests.support.crowds import LETTERS
from tests.support.customers import Customer

# An exchange's outcome is one of these, or an error's code.
OK, LEFT, CUT, GARBLED = "ok", "the client left", "the connection broke", "garbled"


class HangUp(Exception):
    pass


@dataclass(eq=False)
class User:
    customer: Customer
    name: str
    client: httpx2.Client

    def __post_init__(self):
        self.token = self.customer.token_for(self.name, exp=int(time.time()) + 7 * 86400)
        self.tenant_id = self.customer.tenant.store.read().tenant_id


@dataclass
class Exchange:
    user: User
    prompt: str
    length: int
    chat: bool = False
    stream: bool = True
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf
    status: int | None = None
    outcome: str = CUT
    text: str = ""
    usage: dict | None = None
    error: dict | None = None

    def __repr__(self):
        return f"<{self.user.name}: {self.status}, {self.outcome}, {self.text!r}, {self.error}>"

    @property
    def failed(self):
        return self.outcome not in (OK, LEFT)

    def run(self, midway=None):
        """`midway` is called when a stream's first letter has arrived."""
        route = "/v1/chat/completions" if self.chat else "/v1/completions"
        headers = {"authorization": f"Bearer {self.user.token}"}
        try:
            with (
                suppress(httpx2.TransportError),
                self.user.client.stream("POST", route, headers=headers, json=self.body()) as reply,
            ):
                self.status = reply.status_code
                if self.stream and self.status == 200:
                    self._follow(reply, midway)
                elif self._take(json.loads(reply.read())):
                    self.outcome = OK
        except HangUp:
            self.outcome = LEFT
        except ValueError, KeyError:
            self.outcome = GARBLED
        self.ended = time.monotonic()
        return self

    def body(self):
        messages = [{"role": "user", "content": self.prompt}]
        body = {"messages": messages} if self.chat else {"prompt": self.prompt}
        body |= {"model": self.user.customer.appliance.model.name, "max_tokens": self.length}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
        return body | {"temperature": 0, "logit_bias": LETTERS}

    def _follow(self, reply, midway):
        for line in filter(None, reply.iter_lines()):
            if line == "data: [DONE]":
                self.outcome = OK
            elif self._take(json.loads(line.removeprefix("data: "))) and midway and self.text:
                midway, _ = None, midway()
        if self.outcome == CUT:  # a clean end with no last word would pass for a whole answer
            self.outcome = GARBLED

    def _take(self, document):
        if error := document.get("error"):
            self.error, self.outcome = error, error["code"]
            return False
        for choice in document["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            self.text += choice.get("text") or message.get("content") or ""
        self.usage = document.get("usage") or self.usage
        return True


def hang_up():
    raise HangUp
