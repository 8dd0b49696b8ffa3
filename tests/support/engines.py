"""The real vLLM in this process."""

import math
import os
import random
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from flask import Flask

from keyturn.engine import local
from keyturn.model_files import link_model
from keyturn.settings import EngineSettings
from tests.support.device import DEVICE, ENGINE
from tests.support.models import SMOLLM2

PROSE = ["execmodel", "import", "naming", "objects", "function", "try", "class", "comparisons"]


@contextmanager
def engine_environment():
    """Gives SmolLM2's folder."""
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as private:
        link_model(SMOLLM2, Path(private), smollm2 := Path(private) / "smollm2")
        local.prepare_environment(Path(private), DEVICE)
        # vLLM inspects the globals of every loaded module, and Flask's raise outside a request.
        with Flask(__name__).test_request_context():
            yield smollm2


@contextmanager
def running(
    model,
    mode="sealed",
    parking=local.NO_PARKING,
    sharing=local.NO_SHARING,
    adapters=local.NO_ADAPTERS,
    **settings,
):
    """An engine that holds the keys of tenants a, b and c, and lets any of them fill a step."""
    settings = {"burst_sequences": 1024, "prefill_tokens": 1 << 20} | settings
    settings = EngineSettings(**ENGINE | settings)
    with closing(local.LocalEngine(model, settings, mode, parking, sharing, adapters)) as engine:
        for tenant in "abc":
            engine.worker.load_key(tenant, tenant.encode() * 32)
        yield engine


class Engine:
    """An engine, beside transformers in float32."""

    def __init__(self, local, folder, tolerance):
        from transformers import AutoModelForCausalLM

        self.local, self.runner, self.tolerance = local, local.runner, tolerance
        self.plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.scheduler = local.scheduler
        self.random = random.Random(0)

    def prompt(self, length):
        return [self.random.randrange(3, 256) for _ in range(length)]

    def generate(self, *requests, **options):
        options = {"max_tokens": 4, "temperature": 0, "logprobs": 5} | options
        return self.local.generate(*requests, **options)

    def is_right(self, *results):
        return all(self.gap(result) < self.tolerance for result in results)

    @torch.no_grad()
    def gap(self, result):
        """The largest distance from transformers' log-probabilities."""
        answer = result.outputs[0]
        logits = self.plain(torch.tensor([[*result.prompt_token_ids, *answer.token_ids]])).logits
        expected = logits[0, len(result.prompt_token_ids) - 1 : -1].log_softmax(-1)
        gaps = [
            found.logprob - row[token].item()
            for row, step in zip(expected, answer.logprobs, strict=True)
            for token, found in step.items()
        ]
        return torch.tensor(gaps).abs().max()  # torch's max, since it does not drop a NaN


def perplexity(model, mode, cache_dtype, texts, tokens, chunk):
    """In bfloat16, on the start of chapters of Python's language reference.

    Only rows before a chunk are read from the cache; with chunks of one token, all are.
    """
    settings = {"dtype": "bfloat16", "cache_dtype": cache_dtype, "cache_mib": 256}
    with running(model, mode, max_context=tokens + 1, **settings) as engine:
        engine.llm.llm_engine.vllm_config.scheduler_config.long_prefill_token_threshold = chunk
        encode = engine.llm.get_tokenizer().encode
        prompts = [encode(" ".join(topics[name].split()))[:tokens] for name in PROSE[:texts]]
        assert all(len(prompt) == tokens for prompt in prompts)
        results = engine.generate(*(("a", p) for p in prompts), max_tokens=1, prompt_logprobs=0)
    logprobs = [
        found[token].logprob
        for result in results
        for token, found in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
        if found
    ]
    return math.exp(-sum(logprobs) / len(logprobs))
