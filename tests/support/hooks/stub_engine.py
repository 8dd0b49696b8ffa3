"""The engine's real routes and keyring over a scripted model, for quick tests and benchmarks.

The prompt picks the script. Every answer reports what reached the engine.
"""

import asyncio
import json

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict

from keyturn import logs
from keyturn.engine import routes
from keyturn.engine.keyring import Keyring

SECRET = "another tenant's prompt"
running = set()


class Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


def event(finish_reason=None):
    choice = {"index": 0, "delta": {"content": "x"}, "text": "x", "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


async def stream(script, length):
    running.add(task := asyncio.current_task())
    try:
        for _ in range(length):
            yield event()
        await asyncio.sleep(0.05 * (script in ("cut", "unfinished", "error", "abort")))
        while script == "endless":
            yield event()
            await asyncio.sleep(0.01)
        if script == "silent":
            await asyncio.sleep(3600)
        if script == "refused":
            yield f"data: {json.dumps({'error': {'message': 'no', 'code': 400, 'param': 'a'}})}\n\n"
        if script == "error":
            yield f"data: {json.dumps({'error': {'message': SECRET, 'code': 500}})}\n\n"
        if script not in ("cut", "unfinished"):
            yield event("abort" if script == "abort" else "stop")
        if script != "cut":
            yield "data: [DONE]\n\n"
    finally:
        running.discard(task)


async def generate(parsed, request):
    body = parsed.model_dump()
    script = body["messages"][-1]["content"] if "messages" in body else body["prompt"][0]
    if body.get("stream"):
        return StreamingResponse(stream(script, body.get("max_tokens", 3)))
    if script == "error":
        return JSONResponse({"error": {"message": SECRET, "code": 500, "param": None}}, 500)
    if script == "silent":
        running.add(request)
        await request.receive()
        running.discard(request)
    if script == "slow":
        await asyncio.sleep(5)
    choice = {"index": 0, "message": {"role": "assistant", "content": "x"}, "finish_reason": "stop"}
    seen = {"body": body, "headers": dict(request.headers)} if script != "quiet" else {}
    return JSONResponse({"choices": [choice], "running": len(running), **seen})


def serve(runtime):
    async def load_key(handle, key):
        pass

    app = FastAPI()
    paths = ("/v1/chat/completions", "/v1/completions")
    routes.attach(app, dict.fromkeys(paths, (Anything, generate)))
    app.state.keyring, app.state.is_healthy = Keyring(load_key), lambda: True
    logs.withhold_content("engine")
    uvicorn.run(
        app,
        uds=str(runtime.engine),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
    )
