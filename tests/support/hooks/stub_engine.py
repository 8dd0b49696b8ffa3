"""The engine's real routes and keyring over a scripted model, for quick tests and benchmarks.

The prompt picks the script. Every answer reports what reached the engine.
"""

import asyncio
import json
from contextlib import contextmanager

import stub_adapters
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict

from keyturn import logs
from keyturn.engine import routes
from keyturn.engine.keyring import Keyring
from keyturn.engine.sharing.switch import Switch
from keyturn.engine.ticket import Ticket
from keyturn.files import home

SECRET = "another tenant's prompt"
running = set()  # request ids
keys = set()  # handles


class Core:
    async def load_key(self, handle, key):
        keys.add(handle)

    async def abort(self, request_ids):
        running.difference_update(request_ids)

    async def drop_key(self, handle):
        keys.discard(handle)

    async def set_pooling(self, pooling):
        pass


async def render(chat):
    return list(json.dumps(chat["messages"]).encode())


class Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


def event(finish_reason=None, text="x"):
    choice = {"index": 0, "delta": {"content": text}, "text": text, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


@contextmanager
def counted(body):
    running.add(body["request_id"])
    try:
        yield
    finally:
        running.discard(body["request_id"])


async def wait_if_told(script, body):
    """`queued HANDLE` waits for ever under that key, and under no other."""
    if script in ("silent", f"queued {Ticket.of(body['vllm_xargs']).handle}"):
        await asyncio.sleep(3600)


async def stream(script, body):
    with counted(body):
        for _ in range(body.get("max_tokens", 3)):
            yield event()
        await asyncio.sleep(0.05 * (script in ("cut", "unfinished", "error", "abort")))
        while script in ("endless", "flood"):
            text = "x" if Ticket.of(body["vllm_xargs"]).handle in keys else "?"
            yield event(text=text * (1 << 20 if script == "flood" else 1))
            await asyncio.sleep(0.01)
        await wait_if_told(script, body)
        if script == "refused":
            yield f"data: {json.dumps({'error': {'message': 'no', 'code': 400, 'param': 'a'}})}\n\n"
        if script == "error":
            yield f"data: {json.dumps({'error': {'message': SECRET, 'code': 500}})}\n\n"
        if script not in ("cut", "unfinished"):
            yield event("abort" if script == "abort" else "stop")
        if script != "cut":
            yield "data: [DONE]\n\n"


async def generate(parsed, request):
    body = parsed.model_dump()
    script = body["messages"][-1]["content"] if "messages" in body else body["prompt"][0]
    if body.get("stream"):
        return StreamingResponse(stream(script, body))
    if script == "error":
        return JSONResponse({"error": {"message": SECRET, "code": 500, "param": None}}, 500)
    with counted(body):
        await wait_if_told(script, body)
    if script == "slow":
        await asyncio.sleep(5)
    choice = {"index": 0, "message": {"role": "assistant", "content": "x"}, "finish_reason": "stop"}
    answer = {"choices": [choice], "running": len(running)}
    if script != "quiet":
        answer |= {"body": body, "headers": dict(request.headers), "keys": list(keys)}
    return JSONResponse(answer)


def serve(runtime):
    app = FastAPI()
    paths = ("/v1/chat/completions", "/v1/completions")
    routes.attach(app, dict.fromkeys(paths, (Anything, generate)))
    app.state.keyring, app.state.is_healthy = Keyring(Core(), runtime.sharing()), lambda: True
    app.state.switch = Switch(Core().set_pooling, home() / "pooling-stopped")
    app.state.render = render
    stub_adapters.attach(app, runtime)
    logs.withhold_content("engine")
    uvicorn.run(
        app,
        uds=str(runtime.engine),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
    )
