"""A stub for benchmarks, whose answers have the size and shape of vLLM's.

As a patch, it stands behind the engine's routes. As a script, it answers plainly on a port.
A request's `seed`, which every relay passes on, is the milliseconds between a stream's chunks.
"""

import asyncio
import json
import sys

from starlette.responses import JSONResponse, StreamingResponse

HEAD = {"id": f"chatcmpl-{'0' * 32}", "created": 1_800_000_000, "model": "stub"}


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = HEAD | {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n"


# LiteLLM takes a hundred equal chunks in a row for a fault.
WORDS = [event({"content": word}) for word in (" ebb", " flow")]


async def events(length, pause, count):
    clock = asyncio.get_running_loop().time
    start = clock()
    for position in range(length):
        if pause:
            await asyncio.sleep(start + pause * (position + 1) - clock())
        count(1)
        yield WORDS[position % 2]
    yield event({}, "stop")
    yield "data: [DONE]\n\n"


def answer(body, count=lambda tokens: None):
    length = body["max_tokens"]
    if body.get("stream"):
        stream = events(length, body.get("seed", 0) / 1000, count)
        return StreamingResponse(stream, media_type="text/event-stream")
    count(length)
    message = {"role": "assistant", "content": " ebb" * length}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    usage = {"prompt_tokens": 1, "completion_tokens": length, "total_tokens": 1 + length}
    return JSONResponse(HEAD | {"object": "chat.completion", "choices": choices, "usage": usage})


def behind_routes(process, scratch):
    if process == "engine":
        import stub_engine

        from keyturn.engine import counting, launch

        async def generate(parsed, request):
            body, tally = dict(parsed), counting.current.get()
            tally.expect(1, 1, body["max_tokens"])
            await tally.grant()
            return answer(body, tally.add)

        stub_engine.generate, launch.serve = generate, stub_engine.serve


if __name__ == "__main__":
    import uvicorn
    from fastapi import FastAPI

    async def chat(request):
        return answer(await request.json())

    app = FastAPI()
    app.add_route("/v1/chat/completions", chat, ["POST"])
    port = int(sys.argv[1])
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", timeout_keep_alive=600)
