"""What one tenant's burst does to four others, under the fair queue and under vLLM's own.

Run as `make bench-fairness`, on a quiet machine. Both are whole appliances on SmolLM2, and take
turns. The last line is JSON.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import openai

import keyturn
from benchmarks.timing import report
from tests.support.appliance import Appliance
from tests.support.models import SMOLLM2

QUEUES = {"fair": [], "vllm": ["queues.vllms_own"]}
OTHERS = "a", "b", "c", "d"
PROMPT_TOKENS, ANSWER_TOKENS = 48, 64
DELAYS = 0.2, 1.5, 5  # the others come while the burst arrives, is read, and is answered
NEVER_END = {"0": -100, "2": -100}  # SmolLM2's end tokens

draw = random.Random(0)


@dataclass
class Timing:
    first_token: float
    completion: float


async def ask(client, delay=0.0):
    await asyncio.sleep(delay)
    prompt = [draw.randrange(1000, 40_000) for _ in range(PROMPT_TOKENS)]  # so that none hits
    start, times = time.perf_counter(), []
    stream = await client.completions.create(
        model=SMOLLM2,
        prompt=prompt,
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        logit_bias=NEVER_END,
        stream=True,
        stream_options={"include_usage": True},
    )
    async for chunk in stream:
        times.append(time.perf_counter() - start)
        usage = chunk.usage
    assert usage.completion_tokens == ANSWER_TOKENS
    return Timing(times[0], times[-1])


async def trial(appliance, burst, delay):
    """The others' mean times, and answer tokens a second until all is done."""
    async with keyturn.async_http_client(appliance.url, policy=appliance.policy) as http:
        clients = {
            name: openai.AsyncOpenAI(
                base_url=f"{appliance.url}/v1", api_key=token, http_client=http, max_retries=0
            )
            for name, token in appliance.tokens.items()
        }
        await asyncio.gather(*(client.models.list() for client in clients.values()))
        start = time.perf_counter()
        timings = await asyncio.gather(
            *(ask(clients[name], delay) for name in OTHERS),
            *(ask(clients["burst"]) for _ in range(burst)),
        )
        rate = len(timings) * ANSWER_TOKENS / (time.perf_counter() - start)
    others = timings[: len(OTHERS)]
    return Timing(mean(t.first_token for t in others), mean(t.completion for t in others)), rate


def measure(appliance, burst, delay):
    """Beside quiet runs just before and after, since the machine's own speed drifts."""
    before, (during, rate), after = (
        asyncio.run(trial(appliance, size, delay if size else 0)) for size in (0, burst, 0)
    )
    quiet = before[0], after[0]
    return {
        "first_token_ratio": during.first_token / mean(t.first_token for t in quiet),
        "completion_ratio": during.completion / mean(t.completion for t in quiet),
        "first_token_s": during.first_token,
        "completion_s": during.completion,
        "tokens_per_s": rate,
    }


@contextmanager
def serving(patches):
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Appliance(Path(folder), SMOLLM2, patches, "max_context = 2048\n")) as appliance,
    ):
        (plans := Path(folder) / "plans.toml").write_text("[default]\nconcurrency = 1000\n")
        appliance.start().operator("plans", plans)
        appliance.tokens = {name: appliance.onboard(name) for name in ("burst", *OTHERS)}
        asyncio.run(trial(appliance, 4, 0))
        yield appliance


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bursts", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "^deprecated$")  # openai, of its completions
    os.environ.update(
        KEYTURN_ALLOW_SIMULATED="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        DO_NOT_TRACK="1",
        no_proxy="127.0.0.1",
    )
    found = {}
    with ExitStack() as stack:
        appliances = {queue: stack.enter_context(serving(QUEUES[queue])) for queue in QUEUES}
        for burst in options.bursts:
            for turn in range(options.rounds):
                delay = DELAYS[turn % len(DELAYS)]
                for queue, appliance in appliances.items():
                    figures = measure(appliance, burst, delay)
                    found.setdefault(f"{queue}_{burst}", []).append(figures)
                    shown = {name: round(value, 2) for name, value in figures.items()}
                    print(f"{queue}, burst of {burst}, {delay} s in: {shown}", file=sys.stderr)
    report(
        {
            title: {name: round(median(each[name] for each in rounds), 2) for name in rounds[0]}
            | {"worst_completion_ratio": round(max(each["completion_ratio"] for each in rounds), 2)}
            for title, rounds in found.items()
        }
    )


if __name__ == "__main__":
    main()
