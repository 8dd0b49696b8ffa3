"""A generation's answer, which ends when its client leaves or its key is withdrawn."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Send

from keyturn.engine.working_key import WorkingKey
from keyturn.errors import ApiError


async def answer(
    request: Request, request_id: str, key: WorkingKey, generate: Callable[[], Awaitable[Response]]
) -> Response:
    """`generate` must stop when it is cancelled. The request's body must have been read."""
    answering = asyncio.create_task(key.run(request_id, generate))
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        answering.cancel()
        leaving.cancel()
    if not answering.done():
        return Response()  # for nobody
    if isinstance(response := answering.result(), StreamingResponse):
        return _Stream(response, request_id, key)
    return response


class _Stream(StreamingResponse):
    def __init__(self, events: StreamingResponse, request_id: str, key: WorkingKey) -> None:
        super().__init__(events.body_iterator, media_type=events.media_type)
        self._request_id, self._key = request_id, key

    async def stream_response(self, send: Send) -> None:
        async def send_events() -> None:
            async for event in self.body_iterator:
                body = self.render(event)
                await send({"type": "http.response.body", "body": body, "more_body": True})

        last = b""
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            await self._key.run(self._request_id, send_events)
        except ApiError as error:
            last = error.event()
        # The key does not wait for this, so a client that has stopped reading holds nothing up.
        await send({"type": "http.response.body", "body": last})
