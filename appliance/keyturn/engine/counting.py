"""Counting a request's tokens as vLLM takes and makes them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import State

from keyturn_policies.limiter import Size


class Tally:
    """One request's counts. A cache hit changes none of them."""

    def __init__(self, ask_gateway: Callable[[Size], Awaitable[int]], echo_only: bool) -> None:
        self.generated = 0
        self._ask_gateway, self._echo_only = ask_gateway, echo_only
        self._size, self._grant = Size(0, 0, 0, 0), -1
        self._asking = asyncio.Lock()

    def expect(self, prompt_tokens: int, choices: int, max_tokens: int) -> None:
        """For each of the request's prompts, before any of them asks for its grant."""
        assert self._grant < 0 and not self._asking.locked()
        self._size = Size(
            self._size.prompt_tokens + prompt_tokens,
            max(self._size.longest_prompt, prompt_tokens),
            self._size.choices + choices,
            0 if self._echo_only else max(self._size.max_tokens, max_tokens),
        )

    async def grant(self) -> int:
        """The most tokens that each choice may generate. A refused request is cancelled here."""
        async with self._asking:
            if self._grant < 0:
                self._grant = await self._ask_gateway(self._size)
        return self._grant

    def add(self, tokens: int) -> None:
        if not self._echo_only:  # for which vLLM makes one token, and drops it
            self.generated += tokens


current: ContextVar[Tally] = ContextVar("tally")


def start(state: State) -> None:
    """Once vLLM's serving objects exist. From then on, nothing generates without a tally."""
    from vllm.v1.engine.output_processor import RequestState

    generate, make_output = state.engine_client.generate, RequestState.make_request_output
    running: dict[str, Tally] = {}

    def generate_once_granted(
        prompt: Any, sampling: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any]:
        # vLLM calls this for all of a request's prompts before it reads from any.
        tally = current.get()
        tally.expect(len(prompt["prompt_token_ids"]), sampling.n, sampling.max_tokens)

        async def outputs() -> AsyncGenerator[Any]:
            sampling.max_tokens = min(sampling.max_tokens, max(1, await tally.grant()))
            running[request_id] = tally
            try:
                async with aclosing(generate(prompt, sampling, request_id, **options)) as made:
                    async for output in made:
                        yield output
            finally:
                del running[request_id]

        return outputs()

    # Not the outputs themselves: an answer that is not streamed has just one, at its end.
    def count_and_make_output(request: Any, new_token_ids: Any, *rest: Any, **named: Any) -> Any:
        if tally := running.get(request.external_req_id):
            tally.add(len(new_token_ids))
        return make_output(request, new_token_ids, *rest, **named)

    state.engine_client.generate = generate_once_granted
    RequestState.make_request_output = count_and_make_output
