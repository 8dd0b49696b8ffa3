"""vLLM's answers in OpenAI's shape. A field that is not named here never reaches a client."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from pydantic_core import from_json, to_json

from keyturn.engine.chat.reading import Calling, CallReader
from keyturn.engine.chat.template import Json


class Reply:
    def __init__(self, model: str, calling: Calling | None) -> None:
        self._model = model  # as the request named it, be that an alias or an adapter
        self._calling, self._readers = calling, dict[int, CallReader]()

    def shaped(self, vllms: Json) -> bytes:
        """A whole answer, or one chunk."""
        answer = {name: vllms[name] for name in ("id", "object", "created")}
        answer |= {"model": self._model, "choices": list(map(self._choice, vllms["choices"]))}
        if usage := vllms.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            counts = "prompt_tokens", "completion_tokens", "total_tokens"
            answer["usage"] = {name: usage[name] for name in counts}
            answer["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        return to_json(answer, inf_nan_mode="null")

    async def events(
        self, vllms: AsyncGenerator[str], failure: Callable[[Json], Exception]
    ) -> AsyncIterator[bytes]:
        async with aclosing(vllms):
            async for event in vllms:
                if event.startswith("data: [DONE]"):
                    yield event.encode()
                elif "error" in (chunk := from_json(event[6:], cache_strings=False)):
                    raise failure(chunk["error"])
                else:
                    yield b"data: %s\n\n" % self.shaped(chunk)

    def _choice(self, vllms: Json) -> Json:
        choice = {name: vllms.get(name) for name in ("index", "logprobs", "finish_reason")}
        if "text" in vllms:
            return choice | {"text": vllms["text"]}
        is_whole = "message" in vllms
        said = vllms["message" if is_whole else "delta"]
        text, calls = said.get("content") or "", list[Json]()
        if self._calling:
            if not (reader := self._readers.get(vllms["index"])):
                reader = self._readers[vllms["index"]] = CallReader(self._calling)
            text, calls = reader.read(text, is_last=bool(choice["finish_reason"]))
            choice["finish_reason"] = reader.finish_reason(choice["finish_reason"])
        if choice["logprobs"]:
            choice["logprobs"]["refusal"] = None
        message: Json = {"role": "assistant"} if said.get("role") else {}
        if is_whole:
            message |= {"content": None if calls and not text.strip() else text, "refusal": None}
            calls = [{name: call[name] for name in ("id", "type", "function")} for call in calls]
        elif text or message:
            message["content"] = text
        if calls:
            message["tool_calls"] = calls
        return choice | {"message" if is_whole else "delta": message}
