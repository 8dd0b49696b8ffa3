"""The real engine inside this process, where its cache can be seen: for audits and benchmarks."""

import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keyturn.engine import launch
from keyturn.engine.adapters import serving
from keyturn.engine.ticket import Ticket
from keyturn.settings import AdapterSettings, EngineSettings, ParkingSettings, SharingSettings

NO_PARKING = ParkingSettings(ram_mib=0, disk_mib=0, folder=Path(os.devnull))
NO_SHARING = SharingSettings(pool_q=0)
NO_ADAPTERS = AdapterSettings(slots=0)


def prepare_environment(private_folder: Path, device: str) -> None:
    """Call before vLLM is imported."""
    launch.prepare_environment(private_folder, device)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class LocalEngine:
    def __init__(
        self,
        model: Path,
        settings: EngineSettings,
        mode: str,
        parking: ParkingSettings = NO_PARKING,
        sharing: SharingSettings = NO_SHARING,
        adapters: AdapterSettings = NO_ADAPTERS,
    ) -> None:
        from vllm import LLM

        options = launch.engine_options(model, settings, mode, parking, sharing)
        self.llm = LLM(**options, **serving.engine_options(adapters))
        self.worker = self.llm.llm_engine.model_executor.driver_worker
        self.runner = self.worker.model_runner
        self.scheduler = self.worker.scheduler

    def generate(
        self,
        *requests: tuple[str | Ticket, Sequence[int]],
        partition: str | None = None,
        **sampling: Any,
    ) -> list[Any]:
        """Each request is a ticket or handle, and tokens. `partition` gives another's blocks."""
        prepared = [self.prepare(*request, partition, **sampling) for request in requests]
        return list(self.llm.generate(*map(list, zip(*prepared, strict=True)), use_tqdm=False))

    def prepare(
        self,
        sender: str | Ticket,
        prompt: Sequence[int],
        partition: str | None = None,
        **sampling: Any,
    ) -> tuple[dict[str, Any], Any]:
        """A prompt and sampling parameters, as vLLM takes them."""
        from vllm import SamplingParams

        ticket = Ticket(sender) if isinstance(sender, str) else sender
        salt = Ticket(partition or ticket.handle).fields()["cache_salt"]
        parameters = SamplingParams(extra_args=ticket.arguments(), ignore_eos=True, **sampling)
        return {"prompt_token_ids": list(prompt), "cache_salt": salt}, parameters

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm, self.worker, self.runner, self.scheduler
        gc.collect()
