"""A chat's messages, which may be answers as the SDKs return them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from keyturn.gateway.fields import BY_KIND, OTHER, TEXT, Dropped, Fault, Fields

MAX_PARTS = 1000
MAX_CALLS = 1000


class TextPart(Fields):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Dropped[dict[str, Any]] = None


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


def _as_text(part: Any) -> Any:
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind == "refusal":
        return {"type": "text", "text": RefusalPart.model_validate(part).refusal}
    if kind != "text":
        raise Fault("type", "this model reads only text, and no images, audio or files")
    return part


Part = Annotated[TextPart, BeforeValidator(_as_text, json_schema_input_type=TextPart | RefusalPart)]
Parts = Annotated[list[Part], Field(max_length=MAX_PARTS, fail_fast=True)]


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Dropped[Any] = None


class ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Dropped[int] = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Annotated[str, TEXT] | Annotated[Parts, OTHER], BY_KIND] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=MAX_CALLS, fail_fast=True)
    tool_call_id: str | None = None
    refusal: Dropped[str] = None
    annotations: Dropped[list[Any]] = None
    parsed: Dropped[Any] = None

    @model_validator(mode="after")
    def _fit_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise Fault("content", "missing")
        if self.role != "assistant" and self.tool_calls:
            raise Fault("tool_calls", "only an assistant's message has them")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise Fault("tool_call_id", "a tool's message has one, and no other has")
        if self.refusal and not self.content:
            self.content = self.refusal
        return self
