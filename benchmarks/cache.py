"""What sealing costs SmolLM2 in the real engine on this CPU, in time and in perplexity.

Run as `make bench-cache`. The last line is JSON.
"""

import json
import time
from contextlib import ExitStack

from benchmarks.timing import medians_ms
from tests.support.engines import engine_environment, perplexity, running

MODES = ("off", "rotated", "sealed")
TYPES = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"dtype": "bfloat16", "cache_dtype": "fp8"},
}
CONTEXT, STEPS = 512, 40


def start_decoding(engine, batch):
    """Gives the milliseconds that each prompt took to read."""
    prompts = [list(range(1000 * batch + i, 1000 * batch + i + CONTEXT)) for i in range(batch)]
    start = time.perf_counter()
    engine.generate(*(("a", prompt) for prompt in prompts), max_tokens=1)
    elapsed = time.perf_counter() - start

    core = engine.llm.llm_engine
    for i, tokens in enumerate(prompts):
        core.add_request(f"{batch}-{i}", *engine.prepare("a", tokens, max_tokens=STEPS + 8))
    for _ in range(3):
        core.step()
    return round(1000 * elapsed / batch)


def speed(model, settings):
    """The three engines take turns, step by step."""
    with ExitStack() as stack:
        engines = {mode: stack.enter_context(running(model, mode, **settings)) for mode in MODES}
        cores = {mode: engine.llm.llm_engine for mode, engine in engines.items()}
        for batch in (1, 8):
            prefill = {mode: start_decoding(engine, batch) for mode, engine in engines.items()}
            step = medians_ms({mode: core.step for mode, core in cores.items()}, STEPS)
            for core in cores.values():
                assert core.get_num_unfinished_requests() == batch
                while core.has_unfinished_requests():
                    core.step()
            ratio = round(step["sealed"] / step["off"], 3)
            yield batch, {"prefill_ms": prefill, "step_ms": step, "sealed_over_off": ratio}


def main():
    results = {}
    with engine_environment() as model:
        for name, settings in TYPES.items():
            for batch, figures in speed(model, settings):
                results[f"{name}_batch_{batch}"] = figures
                print(name, f"batch {batch}", figures, flush=True)
        for name, dtype in (("bfloat16", "auto"), ("fp8", "fp8")):
            results[f"{name}_perplexity"] = figures = {
                mode: round(perplexity(model, mode, dtype, texts=8, tokens=384, chunk=1), 3)
                for mode in ("off", "sealed")
            }
            print(name, "perplexity", figures, flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
