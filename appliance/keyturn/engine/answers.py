"""A generation's answer, in frames. It ends when the gateway hangs up or its key is withdrawn."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Send

from keyturn.engine import counting
from keyturn.engine.working_key import WorkingKey
from keyturn.errors import ApiError
from keyturn.protocol.frames import GRANT, SIZE_FIELDS, Kind, frame
from keyturn_policies.limiter import Size

PROGRESS_SECONDS = 0.1  # how far the gateway's count may lag while there are no events

Responding = Callable[[], AbstractAsyncContextManager[Response]]  # entered until its last event


async def read_question(request: Request) -> dict[str, Any]:
    """The request's body, up to the grant."""
    body, size = bytearray(), int(request.headers["content-length"]) - GRANT.size
    while len(body) < size:
        body += await _receive(request)
    asked: dict[str, Any] = json.loads(body)
    return asked


async def _receive(request: Request) -> bytes:
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return bytes(message["body"])


class Answer:
    def __init__(self, request: Request, send: Send, echo_only: bool) -> None:
        self._request, self._send = request, send
        self._tally, self._reported = counting.Tally(self._ask_gateway, echo_only), 0
        self._grant, self._granted = b"", asyncio.Event()

    async def give(self, request_id: str, key: WorkingKey, generate: Responding) -> None:
        """`generate` must stop when it is cancelled."""
        counting.current.set(self._tally)
        await self._send({"type": "http.response.start", "status": 200, "headers": []})
        answering = asyncio.create_task(key.run(request_id, lambda: self._stream(generate)))
        tasks = [answering, asyncio.create_task(self._listen())]
        try:
            while not any(task.done() for task in tasks):
                if self._tally.generated > self._reported:
                    await self._frame(Kind.PROGRESS)
                await asyncio.wait(tasks, timeout=PROGRESS_SECONDS, return_when="FIRST_COMPLETED")
            if not answering.done():
                return  # nobody is left to tell
        finally:
            for task in tasks:
                task.cancel()
        # The key does not wait for this, so a client that has stopped reading holds nothing up.
        await self._end(await self._outcome(answering))

    async def _stream(self, generate: Responding) -> Response:
        try:
            async with generate() as response:
                if isinstance(response, StreamingResponse):
                    async for event in response.body_iterator:
                        await self._frame(Kind.EVENT, bytes(response.render(event)))
        except ApiError:
            # vLLM turns a cancellation into a 400, which nobody would fetch and asyncio would log.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            raise
        return response

    async def _outcome(self, answering: asyncio.Task[Response]) -> Response:
        """With the status sent, the app's handlers would no longer see an exception."""
        try:
            return answering.result()
        except Exception as error:
            handlers = self._request.app.exception_handlers
            for kind in filter(handlers.__contains__, type(error).__mro__):
                response: Response = await handlers[kind](self._request, error)
                if response.status_code == 500:
                    logging.getLogger("keyturn").error("a request failed", exc_info=error)
                return response
            raise

    async def _end(self, response: Response) -> None:
        if response.status_code != 200:
            await self._frame(Kind.ERROR, b"%d " % response.status_code + response.body)
        elif not isinstance(response, StreamingResponse):
            await self._frame(Kind.WHOLE, bytes(response.body))
        await self._send({"type": "http.response.body"})

    async def _ask_gateway(self, size: Size) -> int:
        await self._frame(Kind.SIZE, SIZE_FIELDS.pack(*size))
        await self._granted.wait()
        return int(GRANT.unpack(self._grant)[0])

    async def _listen(self) -> None:
        """Takes the grant, and returns when the gateway hangs up."""
        try:
            while True:
                self._grant += await _receive(self._request)
                if len(self._grant) == GRANT.size:
                    self._granted.set()
        except ClientDisconnect:
            return

    async def _frame(self, kind: Kind, content: bytes = b"") -> None:
        self._reported = self._tally.generated
        body = frame(kind, self._reported, content)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
