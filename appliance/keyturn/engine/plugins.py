"""vLLM's entry points. Importing this does nothing to a vLLM that keyturn did not start."""

import asyncio
import copyreg
import os
from argparse import Namespace
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State

from keyturn import logs
from keyturn.engine import counting, routes
from keyturn.engine.adapters import serving as adapters
from keyturn.engine.core_client import CoreClient
from keyturn.engine.keyring import Keyring
from keyturn.engine.sharing.items import published
from keyturn.engine.sharing.switch import Switch
from keyturn.files import home
from keyturn.runtime import announce_ready


def cpu_platform() -> str | None:
    chosen = os.environ.get("KEYTURN_ENGINE_DEVICE") == "cpu"
    return "keyturn.engine.cpu.platform.CpuPlatform" if chosen else None


def register_backend() -> None:
    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.backends.mla.prefill import registry as prefill

    registered = "KEYTURN" in registry.AttentionBackendEnum.__members__
    if "KEYTURN_ENGINE_DEVICE" in os.environ and not registered:
        registry.register_backend("KEYTURN", "keyturn.engine.backend.Backend")
        registry.register_backend("KEYTURN_LATENT", "keyturn.engine.backend.LatentBackend")
        prefill.register_mla_prefill_backend(
            prefill.MLAPrefillBackendEnum.CUSTOM, "keyturn.engine.backend.NoPrefill"
        )
        # On a GPU the core is spawned, and unpickles its configuration before it loads plugins.
        copyreg.pickle(registry.AttentionBackendEnum, lambda each: (_backend_named, (each.name,)))


def _backend_named(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register_backend()
    return AttentionBackendEnum[name]


class Routes:
    """Replaces all of vLLM's HTTP routes, so that no request goes round the keyring."""

    name = "keyturn_routes"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        from keyturn.engine.chat.serving import GENERATORS

        app.router.routes.clear()
        routes.attach(app, GENERATORS)
        adapters.attach(app)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        from keyturn.engine.chat import serving as chat

        await engine_client.collective_rpc("withhold_logs")
        runtime, self._core = args.keyturn_runtime, CoreClient(engine_client)
        chat.start(state, engine_client.renderer.tokenizer, runtime.settings().engine.tool_parser)
        state.is_healthy = lambda: not engine_client.errored
        state.keyring = Keyring(self._core, runtime.sharing())
        state.switch = Switch(self._core.set_pooling, home() / "pooling-stopped")
        counting.start(state)
        await adapters.start(engine_client, state, runtime)
        await self._core.open_sharing(await published(runtime.catalogue(), state.render))
        await self._core.set_pooling(state.switch.pooling)

    async def start(self, state: State) -> None:
        logs.withhold_content("engine")
        self._expiring = asyncio.create_task(self._core.keep_expiring())
        announce_ready()
