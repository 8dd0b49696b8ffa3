"""vLLM's entry points. Importing this does nothing to a vLLM that keyturn did not start."""

import os
from argparse import Namespace
from inspect import unwrap
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State

from keyturn import logs
from keyturn.engine import routes
from keyturn.engine.core_client import CoreClient
from keyturn.engine.keyring import Keyring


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


class Routes:
    """Replaces all of vLLM's HTTP routes, so that no request goes round the keyring."""

    name = "keyturn_routes"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        from vllm.entrypoints.openai.chat_completion import api_router as chat
        from vllm.entrypoints.openai.completion import api_router as text

        # vLLM's decorators run a handler in a task of its own, which a cancellation would miss.
        create_chat = unwrap(chat.create_chat_completion)
        create_text = unwrap(text.create_completion)
        app.router.routes.clear()
        routes.attach(
            app,
            {
                "/v1/chat/completions": (chat.ChatCompletionRequest, create_chat),
                "/v1/completions": (text.CompletionRequest, create_text),
            },
        )

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        await engine_client.collective_rpc("withhold_logs")
        state.keyring = Keyring(CoreClient(engine_client))
        state.is_healthy = lambda: not engine_client.errored

    async def start(self, state: State) -> None:
        logs.withhold_content("engine")
