"""vLLM's entry points. Importing this does nothing to a vLLM that keyturn did not start."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from inspect import unwrap
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State

from keyturn import logs
from keyturn.engine import counting, routes
from keyturn.engine.adapters import serving as adapters
from keyturn.engine.core_client import CoreClient
from keyturn.engine.keyring import Keyring
from keyturn.engine.sharing.items import Chat, published
from keyturn.engine.sharing.switch import Switch
from keyturn.files import home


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
        adapters.attach(app)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        await engine_client.collective_rpc("withhold_logs")
        runtime, self._core = args.keyturn_runtime, CoreClient(engine_client)
        state.render = partial(_render, state)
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


async def _render(state: State, chat: Chat) -> Sequence[int]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    # Whatever is wrong with a request's messages, its own rendering will say.
    with suppress(Exception):
        request = ChatCompletionRequest(**deepcopy(chat), max_completion_tokens=1)
        _, (prompt,) = await state.openai_serving_chat.render_chat_request(request)
        return list(prompt["prompt_token_ids"])
    return []
