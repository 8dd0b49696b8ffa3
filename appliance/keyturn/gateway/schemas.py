"""The allow-list of request fields. What is not named here never reaches the engine."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from keyturn.errors import ApiError, problems
from keyturn.gateway.fields import BY_KIND, OTHER, TEXT, Dropped, Fault, Fields
from keyturn.gateway.messages import Message
from keyturn.gateway.tools import ResponseFormat, ToolChoice, Tools, check_together
from keyturn_policies.limiter import Size

MAX_CHOICES = 128  # n, times the number of prompts
MAX_MESSAGES = 10_000
MAX_LOGPROBS = 1_000_000  # in one answer. The engine holds each as an object until the end.
SUCCESSORS = {"functions": "tools", "function_call": "tool_choice"}

Count = Annotated[int, Field(ge=0, le=1 << 24)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
# vLLM adds each choice's index to the seed, dies if the sum overflows, and reads -1 as no seed.
Seed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63), AfterValidator(lambda s: s % (1 << 62))]
Partition = Annotated[str, Field(max_length=1024)]
Text = Annotated[str, Field(min_length=1)]
TokenIds = Annotated[list[Count], Field(min_length=1, fail_fast=True)]
Stop = Annotated[Text, Field(max_length=1000)]
Stops = Annotated[list[Stop], Field(max_length=4, fail_fast=True)]
Prompt = Annotated[Annotated[Text, TEXT] | Annotated[TokenIds, OTHER], BY_KIND]
Prompts = Annotated[list[Prompt], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
# OpenAI reads 0 as the likeliest token alone, and vLLM refuses it.
TopP = Annotated[float, Field(ge=0, le=1), AfterValidator(lambda p: max(p, 1e-6))]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    """OpenAI's four spellings, as a list of prompts."""
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


def _refusal(error: ValidationError) -> ApiError:
    (place, cause), fault = problems(error)[0], error.errors()[0]
    steps = [step for step in place.split(".") if step not in ("", TEXT.tag, OTHER.tag)]
    if isinstance(inner := fault.get("ctx", {}).get("error"), Fault):
        steps.append(inner.place)
    place = ".".join(steps)
    if fault["type"] != "extra_forbidden":
        return ApiError(400, "invalid_request", f"{place or 'The body'}: {cause}", place or None)
    advice = f" Use `{SUCCESSORS[place]}`." if place in SUCCESSORS else ""
    message = f"The field `{place}` is not supported.{advice}"
    return ApiError(400, "unsupported_parameter", message, place)


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Dropped[Literal[False]] = None


class Generation(Fields):
    route: ClassVar[str]

    model: str
    max_tokens: Count | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: TopP | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: Seed | None = None
    stop: Annotated[Stops, BeforeValidator(_listed, json_schema_input_type=Stop | Stops)] = []
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: (
        Annotated[
            dict[
                Annotated[str, Field(pattern="^[0-9]{1,8}$")],
                Annotated[float, Field(ge=-100, le=100)],
            ],
            Field(
                max_length=300, fail_fast=True, json_schema_extra={"additionalProperties": False}
            ),
        ]
        | None
    ) = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Partition | None = None
    prompt_cache_key: Partition | None = None
    user: Dropped[str] = None  # only a token can name a user

    @property
    def choices(self) -> int:
        return self.n

    @property
    def states_length(self) -> bool:
        return self.max_tokens is not None

    @property
    def logprobs_per_token(self) -> int:
        raise NotImplementedError

    def echoed(self, size: Size) -> int:
        return 0

    def fitted(self, size: Size) -> Size:
        """Within `MAX_LOGPROBS`. A length that the caller has stated is refused, never cut."""
        if not self.logprobs_per_token:
            return size
        most = (MAX_LOGPROBS // self.logprobs_per_token - self.echoed(size)) // size.choices
        if most < (size.max_tokens if self.states_length else 1):
            message = (
                f"An answer may hold {MAX_LOGPROBS:,} log-probabilities. Ask for fewer of them, "
                "or for fewer tokens or choices."
            )
            raise ApiError(400, "invalid_request", message, "logprobs")
        return size._replace(max_tokens=min(size.max_tokens, most))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise _refusal(error) from None
        if request.choices > MAX_CHOICES:
            message = f"n times the number of prompts is at most {MAX_CHOICES}."
            raise ApiError(400, "invalid_request", message, "n")
        return request

    def for_engine(self) -> bytes:
        return self.model_dump_json(exclude_unset=True).encode()


class Chat(Generation):
    route = "/v1/chat/completions"

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: Annotated[str, Field(max_length=16)] | None = None
    store: Dropped[Literal[False]] = None
    modalities: Dropped[Annotated[list[Literal["text"]], Field(fail_fast=True)]] = None
    metadata: Dropped[dict[str, Any]] = None
    prediction: Dropped[dict[str, Any]] = None
    prompt_cache_options: Dropped[dict[str, Any]] = None
    prompt_cache_retention: Dropped[str] = None
    safety_identifier: Dropped[str] = None
    service_tier: Dropped[str] = None
    verbosity: Dropped[str] = None

    @property
    def states_length(self) -> bool:
        return super().states_length or self.max_completion_tokens is not None

    @property
    def logprobs_per_token(self) -> int:
        return 1 + (self.top_logprobs or 0) if self.logprobs else 0

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        check_together(self.tools, self.tool_choice, self.response_format)
        return self


class Completion(Generation):
    route = "/v1/completions"

    prompt: Annotated[Prompts, BeforeValidator(_prompts, json_schema_input_type=Prompt | Prompts)]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Dropped[Literal[1]] = None
    suffix: Dropped[Literal[""]] = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @property
    def logprobs_per_token(self) -> int:
        return 0 if self.logprobs is None else 1 + self.logprobs

    def echoed(self, size: Size) -> int:
        return self.n * size.prompt_tokens if self.echo else 0
