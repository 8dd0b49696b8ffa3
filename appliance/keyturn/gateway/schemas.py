"""The allow-list of request fields. What is not named here never reaches the engine."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from keyturn.errors import ApiError, problems

MAX_CHOICES = 128  # n, times the number of prompts
MAX_MESSAGES = 10_000
MAX_PARTS = 1000

Count = Annotated[int, Field(ge=0, le=1 << 24)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
# vLLM adds each choice's index to the seed, dies if the sum overflows, and reads -1 as no seed.
Seed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63), AfterValidator(lambda s: s % (1 << 62))]
Partition = Annotated[str, Field(max_length=1024)]
Text = Annotated[str, Field(min_length=1)]
TokenIds = Annotated[list[Count], Field(min_length=1, fail_fast=True)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    """OpenAI's four spellings, as a list of prompts."""
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


def _kind(value: Any) -> str:
    return "<text>" if isinstance(value, str) else "<list>"


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, fields: Any) -> Any:
        """Clients send null for what they do not use, and echo replies with `tool_calls: []`."""
        if not isinstance(fields, dict):
            return fields
        given = {
            name: value
            for name, value in fields.items()
            if value is not None and (value != [] or name in cls.model_fields)
        }
        # One unknown field is enough to name. A million would each get an error of its own.
        unknown = [name for name in given if name not in cls.model_fields]
        for name in unknown[1:]:
            del given[name]
        return given


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True), Tag("<list>")],
        Discriminator(_kind),
    ]
    name: str | None = None


class StreamOptions(_Fields):
    include_usage: bool = False


class Generation(_Fields):
    route: ClassVar[str]

    model: str
    max_tokens: Count | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: Seed | None = None
    stop: Annotated[
        list[Annotated[Text, Field(max_length=1000)]],
        Field(max_length=4, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: (
        Annotated[
            dict[
                Annotated[str, Field(pattern="^[0-9]{1,8}$")],
                Annotated[float, Field(ge=-100, le=100)],
            ],
            Field(max_length=300, fail_fast=True),
        ]
        | None
    ) = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Partition | None = None
    prompt_cache_key: Partition | None = None
    user: str | None = Field(default=None, exclude=True)  # only a token can name a user

    @property
    def choices(self) -> int:
        return self.n

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            place, cause = problems(error)[0]
            place = place.replace(".<text>", "").replace(".<list>", "")
            if error.errors()[0]["type"] == "extra_forbidden":
                message = f"The field `{place}` is not supported."
                raise ApiError(400, "unsupported_parameter", message, place) from None
            message = f"{place or 'The body'}: {cause}"
            raise ApiError(400, "invalid_request", message, place or None) from None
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
    store: Literal[False] = Field(default=False, exclude=True)
    metadata: dict[str, Any] = Field(default={}, exclude=True)


class Completion(Generation):
    route = "/v1/completions"

    prompt: Annotated[
        list[
            Annotated[
                Annotated[Text, Tag("<text>")] | Annotated[TokenIds, Tag("<list>")],
                Discriminator(_kind),
            ]
        ],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    echo: bool = False
    logprobs: TopLogprobs | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)
