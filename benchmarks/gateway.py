"""What the gateway adds to a stub engine, beside LiteLLM's proxy and no relay at all.

Run as `make bench-gateway`. The last line is JSON.
"""

import argparse
import asyncio
import http.client
import json
import secrets
import ssl
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from urllib.parse import urlsplit

import aiohttp
import uvloop

from benchmarks.servers import listening, peer, scratch, serving_stub
from benchmarks.timing import in_turns, medians_ms, report
from keyturn.client.http import pinned_context
from keyturn.client.verification import attest, read_once
from tests.support.appliance import HOOKS, free_port

ROUTE = "/v1/chat/completions"
ASK = {"model": "stub", "messages": [{"role": "user", "content": "tide " * 200}], "max_tokens": 16}
PACED = {"max_tokens": 100, "seed": 50}  # the stub sends a chunk every 50 ms
UNPACED, UNPACED_STREAMS = {"max_tokens": 1000}, 20
# LiteLLM fetches each of these as it starts, unless it is told to use its own copy.
FETCHED = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"),
    *("BLOG_POSTS", "POLICY_TEMPLATES"),
)
LITELLM = {f"LITELLM_LOCAL_{name}": "True" for name in FETCHED} | {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
}


@dataclass
class Way:
    url: str
    token: str = "none"
    tls: ssl.SSLContext | None = None

    @property
    def headers(self):
        return {"authorization": f"Bearer {self.token}", "content-type": "application/json"}

    def asker(self):
        """Sends one request at each call, on a connection that stays open."""
        secure = partial(http.client.HTTPSConnection, context=self.tls)
        connection = (secure if self.tls else http.client.HTTPConnection)(urlsplit(self.url).netloc)
        body = json.dumps(ASK).encode()

        def ask():
            connection.request("POST", ROUTE, body, self.headers)
            answer = connection.getresponse().read()
            assert b" ebb" * ASK["max_tokens"] in answer, answer

        return ask

    async def streams(self, count, fields):
        """The seconds until each has ended. All start at once, on new connections."""
        body = json.dumps(ASK | fields | {"stream": True}).encode()

        async def stream():
            async with session.post(self.url + ROUTE, data=body) as response:
                events = await response.read()
            assert events.count(b' ebb"') + events.count(b' flow"') == fields["max_tokens"], events
            assert events.endswith(b"[DONE]\n\n")
            return time.perf_counter() - start

        connector = aiohttp.TCPConnector(limit=0, ssl=self.tls or True)
        async with aiohttp.ClientSession(connector=connector, headers=self.headers) as session:
            start = time.perf_counter()
            return await asyncio.gather(*(stream() for _ in range(count)))


@contextmanager
def litellm(log, upstream, **environment):
    """With one worker and a master key. Without a database it has no plans, and keeps no usage."""
    port, key, config = free_port(), f"sk-{secrets.token_hex(16)}", log.with_suffix(".yaml")
    model = {"model": "openai/stub", "api_base": f"{upstream}/v1", "api_key": "none"}
    config.write_text(json.dumps({"model_list": [{"model_name": "stub", "litellm_params": model}]}))
    command = peer("litellm"), "--config", config, "--host", "127.0.0.1", "--port", port
    with listening(port, command, log, LITELLM_MASTER_KEY=key, **LITELLM, **environment) as url:
        yield Way(url, key)


def measure(ways, options):
    def streams(count, fields):
        actions = {
            name: lambda way=way: uvloop.run(way.streams(count, fields))
            for name, way in ways.items()
        }
        return in_turns(actions, options.rounds).items()

    latency = medians_ms({name: way.asker() for name, way in ways.items()}, options.requests)
    lengths = {
        name: median(map(median, rounds)) for name, rounds in streams(options.streams, PACED)
    }
    chunks = UNPACED_STREAMS * UNPACED["max_tokens"]
    rates = {
        name: round(chunks / median(map(max, rounds)))
        for name, rounds in streams(UNPACED_STREAMS, UNPACED)
    }
    relays = [name for name in ways if name != "direct"]
    return {
        **{f"{name}_added_ms": round(latency[name] - latency["direct"], 3) for name in relays},
        "request_ms": latency,
        "stream_s": {name: round(seconds, 2) for name, seconds in lengths.items()},
        "stream_ratio": {name: round(lengths[name] / lengths["direct"], 3) for name in relays},
        "chunks_a_second": rates,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch() as folder, ExitStack() as stack:
        port = free_port()
        stub = sys.executable, HOOKS / "steady_engine.py", port
        direct = stack.enter_context(listening(port, stub, folder / "direct.log"))
        appliance = stack.enter_context(serving_stub(folder))
        appliance.onboard("acme")
        token = appliance.tenants.token("acme", "--user", "ada")
        statement = attest(appliance.url, read_once(appliance.policy)).statement
        ways = {
            "direct": Way(direct),
            "keyturn": Way(appliance.url, token, pinned_context(statement.tls_certificate)),
            "litellm": stack.enter_context(litellm(folder / "litellm.log", direct)),
            "litellm_rust": stack.enter_context(
                litellm(folder / "rust.log", direct, LITELLM_RUST_FIRST="1")
            ),
        }
        results = measure(ways, options)
    report(results)


if __name__ == "__main__":
    main()
