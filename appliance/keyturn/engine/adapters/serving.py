"""Adapters' part in vLLM's server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State

from keyturn.errors import model_not_found
from keyturn.runtime import Runtime
from keyturn.settings import AdapterSettings


class Adapters:
    def __init__(self, runtime: Runtime) -> None:
        self._names = runtime.settings().model_names

    @asynccontextmanager
    async def using(self, tenant: str, model: str) -> AsyncIterator[str | None]:
        """Whatever vLLM generates within this runs on that model.

        Gives None for the base model, and for an adapter the name of its cache partition.
        """
        if model not in self._names:
            raise model_not_found(self._names[0])
        yield None


def engine_options(settings: AdapterSettings) -> dict[str, Any]:
    return {}


def attach(app: FastAPI) -> None:
    """The engine's routes for adapters."""


async def start(engine_client: Any, state: State, runtime: Runtime) -> None:
    """Once `state.keyring` exists."""
    state.adapters = Adapters(runtime)
