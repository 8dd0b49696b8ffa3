"""Adapters' part in vLLM's server."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import State

from keyturn.engine.adapters.base import Base
from keyturn.engine.adapters.library import Core, Library, Loaded
from keyturn.engine.adapters.routes import attach
from keyturn.engine.adapters.shelf import Shelf
from keyturn.engine.adapters.uploads import Uploads
from keyturn.engine.core_client import CoreClient
from keyturn.engine.keyring import Keyring
from keyturn.runtime import Runtime
from keyturn.settings import AdapterSettings

__all__ = ["Adapters", "attach", "engine_options", "start"]

# Not `kv_b_proj`, which latent attention folds into its own products, nor routed experts.
TARGETS = [
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
]

chosen: ContextVar[Loaded | None] = ContextVar("adapter", default=None)


class Adapters:
    def __init__(
        self, runtime: Runtime, keyring: Keyring, core: Core, modules: Mapping[str, tuple[int, int]]
    ) -> None:
        settings = runtime.settings()
        self._names = settings.model_names
        names = [*self._names, settings.model]
        base = Base(names, modules, settings.engine.dtype, settings.adapters)
        self.library = Library(base, Shelf(runtime.adapters), keyring, core)
        self.uploads = Uploads(self.library)

    @asynccontextmanager
    async def using(self, tenant: str, model: str, most: int) -> AsyncIterator[str | None]:
        """Whatever vLLM generates within this runs on that model.

        Gives None for the base model, and for an adapter the name of its cache partition.
        """
        if model in self._names:
            yield None
            return
        async with self.library.lending(tenant, model, most) as loaded:
            chosen.set(loaded)
            try:
                yield loaded.version
            finally:
                chosen.set(None)


def engine_options(settings: AdapterSettings) -> dict[str, Any]:
    options = {
        "enable_lora": True,
        "max_loras": settings.slots,
        "max_lora_rank": settings.max_rank,
        "lora_target_modules": TARGETS,
    }
    return options if settings.slots else {}


async def start(engine_client: Any, state: State, runtime: Runtime) -> None:
    """Once `state.keyring` exists. vLLM's own table of adapters, by name alone, stays empty."""
    from vllm.lora.request import LoRARequest

    def generate_on_chosen(*args: Any, **options: Any) -> Any:
        if loaded := chosen.get():
            options["lora_request"] = LoRARequest(loaded.version, loaded.number, lora_path="-")
        return generate(*args, **options)

    core, generate = CoreClient(engine_client), engine_client.generate
    state.adapters = Adapters(runtime, state.keyring, core, await core.adaptable_modules())
    engine_client.generate = generate_on_chosen
