"""A stub model whose every letter follows from its tenant, its prompt and its place.

It streams at a pace, and reports hits as a cache would. The prompt `flood` keeps its script.
"""

import asyncio
import hashlib
import json
import time
from functools import lru_cache
from string import ascii_lowercase

TOKEN_SECONDS = 0.004


def recital(tenant, prompt, length):
    stream = hashlib.shake_128(f"{tenant} {prompt}".encode()).digest(length)
    return "".join(ascii_lowercase[byte % 26] for byte in stream)


def install(process, scratch):
    if process != "engine":
        return
    import stub_engine
    from fastapi.responses import JSONResponse, StreamingResponse

    from keyturn.engine import counting
    from keyturn.engine.ticket import Ticket

    scripted = stub_engine.generate

    @lru_cache(4096)
    def first_seen(partition, prompt):
        return time.monotonic()

    async def generate(parsed, request):
        body, tally, now = parsed.model_dump(), counting.current.get(), time.monotonic()
        ticket = Ticket.of(body["vllm_xargs"])
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"][0]
        if prompt == "flood":
            return await scripted(parsed, request)
        cached = len(prompt) * (first_seen(body["cache_salt"], prompt) < now)

        async def letters():
            tally.expect(len(prompt), 1, body["max_tokens"])
            for letter in recital(ticket.tenant, prompt, await tally.grant()):
                await asyncio.sleep(TOKEN_SECONDS)
                tally.add(1)
                yield letter if ticket.handle in stub_engine.keys else "?"

        def choice(text, finish_reason=None):
            return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}

        def usage():
            details = {"prompt_tokens_details": {"cached_tokens": cached}}
            return {"usage": stub_engine.usage(len(prompt)) | details}

        async def events():
            async for letter in letters():
                yield f"data: {json.dumps(choice(letter))}\n\n"
            for last in (choice("", "length"), {"choices": []} | usage()):
                yield f"data: {json.dumps(last)}\n\n"
            yield "data: [DONE]\n\n"

        if body.get("stream"):
            return StreamingResponse(events())
        text = "".join([letter async for letter in letters()])
        return JSONResponse(choice(text, "length") | usage())

    stub_engine.generate = generate
