"""The engine's real routes and keyring over a scripted model, for quick tests and benchmarks.

The prompt picks the script. Every answer reports what reached the engine. A prompt's tokens are its
words, and an answer has three unless the request or the script says otherwise.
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
from keyturn.engine import counting, routes
from keyturn.engine.keyring import Keyring
from keyturn.engine.sharing.switch import Switch
from keyturn.engine.ticket import Ticket
from keyturn.files import home

CONTEXT = 1 << 20
SECRET = "another tenant's prompt"
running = set()  # request ids
keys = set()  # handles
crowd = asyncio.Barrier(200)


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


def event(finish_reason=None, text="x", index=0):
    """Each is one token, but for the one that ends a choice."""
    counting.current.get().add(finish_reason is None)
    choice = {"index": index, "delta": {"content": text}, "text": text}
    return f"data: {json.dumps({'choices': [choice | {'finish_reason': finish_reason}]})}\n\n"


async def admitted(script, body):
    """The prompt's tokens, the number of choices, and the length of each."""
    tally, n = counting.current.get(), body.get("n", 1)
    stated = body.get("max_completion_tokens", body.get("max_tokens"))
    prompts = body.get("prompt") or [" ".join(str(m.get("content")) for m in body["messages"])]
    sizes = [len(prompt.split() if isinstance(prompt, str) else prompt) for prompt in prompts]
    for size in sizes:
        tally.expect(size, n, CONTEXT if stated is None else stated)
    length = await tally.grant()
    if script == "crowd":
        await crowd.wait()
    return (
        sum(sizes),
        n * len(sizes),
        min(length, 3) if stated is None and script != "long" else length,
    )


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
    prompt_tokens, choices, length = await admitted(script, body)
    with counted(body):
        for position in range(choices * length):
            yield event(index=position % choices)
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
            for index in range(choices - (script == "one short")):
                yield event("abort" if script == "abort" else "stop", "", index)
        if body.get("stream_options", {}).get("include_usage"):
            yield f"data: {json.dumps({'choices': [], 'usage': usage(prompt_tokens)})}\n\n"
        if script != "cut":
            yield "data: [DONE]\n\n"


def usage(prompt_tokens):
    generated = counting.current.get().generated
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": generated}
    return counts | {"total_tokens": prompt_tokens + generated}


async def generate(parsed, request):
    body = parsed.model_dump()
    script = body["messages"][-1].get("content") if "messages" in body else body["prompt"][0]
    if body.get("stream"):
        return StreamingResponse(stream(script, body))
    prompt_tokens, choices, length = await admitted(script, body)
    if script == "refused":
        return JSONResponse({"error": {"message": "no", "code": 400, "param": "a"}}, 400)
    if script == "error":
        return JSONResponse({"error": {"message": SECRET, "code": 500, "param": None}}, 500)
    counting.current.get().add(choices * length)
    with counted(body):
        await wait_if_told(script, body)
        for _ in range(400 * (script == "busy")):
            counting.current.get().add(1)
            await asyncio.sleep(0.05)
    if script == "slow":
        await asyncio.sleep(5)
    choice = {"message": {"role": "assistant", "content": "x" * length}, "finish_reason": "stop"}
    answer = {"choices": [{"index": index, **choice} for index in range(choices)]}
    answer |= {"usage": usage(prompt_tokens), "running": len(running)}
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
