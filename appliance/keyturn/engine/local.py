"""The real engine inside this process, where its cache can be seen: for audits and benchmarks."""

import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keyturn.engine import launch
from keyturn.engine.keyring import request_fields
from keyturn.settings import EngineSettings


def prepare_environment(private_folder: Path, device: str) -> None:
    """Call before vLLM is imported."""
    launch.prepare_environment(private_folder, device)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class LocalEngine:
    def __init__(self, model: Path, settings: EngineSettings, mode: str) -> None:
        from vllm import LLM

        self.llm = LLM(**launch.engine_options(model, settings, mode))
        self.worker = self.llm.llm_engine.model_executor.driver_worker
        self.runner = self.worker.model_runner

    def generate(
        self, *requests: tuple[str, Sequence[int]], partition: str | None = None, **sampling: Any
    ) -> list[Any]:
        """Each request is a key's handle and token ids. `partition` gives them another's blocks."""
        from vllm import SamplingParams

        prompts, parameters = [], []
        for handle, prompt in requests:
            salt = request_fields(partition or handle, "")["cache_salt"]
            prompts.append({"prompt_token_ids": list(prompt), "cache_salt": salt})
            key = request_fields(handle, "")["vllm_xargs"]
            parameters.append(SamplingParams(extra_args=key, ignore_eos=True, **sampling))
        return list(self.llm.generate(prompts, parameters, use_tqdm=False))

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm, self.worker, self.runner
        gc.collect()
