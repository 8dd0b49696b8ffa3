"""The nursery: a process that holds a vocabulary and nothing else, and forks for each request.

So a grammar's native code runs apart from all keys, shares no cache with another request's, and
can crash or run away alone. A child reads tokens, and answers each with the mask of those that may
follow, or with a refusal.
"""

import fcntl
import json
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from keyturn.engine.grammars.matcher import MASK, REFUSED, STARTED, read_all
from keyturn.engine.grammars.spec import Schema, Setup, Spec

# With free white space, a model can go on for ever without saying anything.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LIMITS = LLParserLimits(verbose_errors=False, initial_lexer_fuel=10_000_000)


class Refusal(Exception):
    pass


class Vocabulary:
    """llguidance would keep `<tool_call>` and `<think>` out of all text, as it does control tokens.

    It also knows one end token, and a request has its own. A spare id stands for those.
    """

    bos_token_id = None

    def __init__(self, setup: Setup) -> None:
        added = json.loads(setup.tokenizer)["added_tokens"]
        stock = LLTokenizer(setup.tokenizer, eos_token=0, slices=[])
        known = range(min(setup.size, stock.vocab_size))
        self.tokens = [stock.decode_bytes([token]) for token in known]
        self.tokens += [b""] * (setup.size - len(known)) + [b"<end>"]
        self.eos_token_id = setup.size
        self.special_token_ids = [self.eos_token_id] + [
            token["id"]
            for token in added
            if token["special"] and token["content"] not in setup.markers and token["id"] in known
        ]
        self._stock, self._special = stock, set(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._stock.tokenize_bytes(text)
        if self._special.isdisjoint(tokens):
            return tokens
        # A schema has spelt out a control token. It must stay text.
        return [token for byte in text for token in self._stock.tokenize_bytes(bytes([byte]))]


def enforceable(asked: Schema) -> dict[str, Any]:
    def attempts() -> Iterator[dict[str, Any]]:
        yield asked.schema | {"x-guidance": LAYOUT}
        if asked.least != "all":
            yield asked.schema | {"x-guidance": LAYOUT | {"lenient": True, "coerce_one_of": True}}
        if asked.least == "object":
            yield {"type": "object", "x-guidance": LAYOUT}

    for schema in attempts():
        grammar = json.dumps({"grammars": [{"json_schema": schema}]})
        if not (cause := LLMatcher.validate_grammar(grammar, limits=LIMITS)):
            return schema
    raise Refusal(f"{asked.param}: {cause}")


def masks(tokenizer: LLTokenizer, setup: Setup, order: str, line: socket.socket) -> Iterator[bytes]:
    signal.setitimer(signal.ITIMER_PROF, setup.allowance.compile_seconds)
    ends, _, text = order.partition("\n")
    spec, stops = Spec.loads(text), sum(1 << token for token in json.loads(ends))
    parts = [{"name": f"s{i}", "json_schema": enforceable(s)} for i, s in enumerate(spec.schemas)]
    grammar = json.dumps({"grammars": [{"lark_grammar": spec.lark}, *parts]})
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    end = 1 << setup.size
    while True:
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed = (allowed | stops if allowed & end else allowed & ~stops) & (end - 1)
        if matcher.is_error() or not allowed:
            raise Refusal(matcher.get_error() or "no token can continue the answer")
        yield allowed.to_bytes(-(-setup.size // 32) * 4, "little")
        if not (token := line.recv(4)):
            return
        signal.setitimer(signal.ITIMER_PROF, setup.allowance.token_seconds)
        matcher.consume_token(int.from_bytes(token))


def confine(mib: int) -> None:
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + (mib << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if the machine runs out of memory, this goes before the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(5)


@contextmanager
def dying_with(line: socket.socket) -> Iterator[None]:
    """Until the first mask the engine can only hang up, and SIGIO ends even native code."""
    flags = fcntl.fcntl(line, fcntl.F_GETFL)
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETFL, flags | os.O_ASYNC)
    if select.select([line], [], [], 0)[0]:  # it has already
        signal.raise_signal(signal.SIGIO)
    yield
    fcntl.fcntl(line, fcntl.F_SETFL, flags)


def is_new_child() -> bool:
    """With no process to spare, this order is dropped, and later ones are still taken."""
    with suppress(OSError):
        return not os.fork()
    return False


def serve(orders: socket.socket, setup: Setup) -> None:
    tokenizer = LLTokenizer(TokenizerWrapper(Vocabulary(setup)))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(orders, 1, 2)[1]:
        if is_new_child():
            orders.close()
            line = socket.socket(fileno=files[0])
            try:
                confine(setup.allowance.mib)
                line.send(STARTED)
                answers = masks(tokenizer, setup, read_all(files[1]), line)
                with dying_with(line):
                    first = next(answers)
                for mask in chain([first], answers):
                    line.send(MASK + mask)
            except Refusal as refusal:
                line.send(REFUSED + " ".join(str(refusal)[:400].split()).encode())
            finally:
                os._exit(0)
        for file in files:
            os.close(file)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Setup.loads(read_all(sys.stdin.fileno())))
