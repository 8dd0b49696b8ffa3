"""Counting a request's tokens as vLLM takes and makes them."""

from starlette.datastructures import State


def start(state: State) -> None:
    """Once vLLM's serving objects exist."""
