"""A chat's tools, and the schemas of their arguments and of its answer."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from keyturn.gateway.fields import BY_KIND, OTHER, TEXT, Fault, Fields

MAX_TOOLS = 128
MAX_DEPTH = 32  # of schemas within schemas
MAX_BYTES = 1 << 19  # of `tools` and `response_format` together

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DIRECT = frozenset(
    {"items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)


def _within(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif keyword in _DIRECT:
            yield from value if isinstance(value, list) else [value]


def _checked(schema: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """What is wrong whether or not the schema is strict. The engine's matcher judges the rest."""
    if depth > MAX_DEPTH:
        raise ValueError(f"schemas may nest {MAX_DEPTH} deep")
    types = schema.get("type", [])
    if any(each not in _TYPES for each in (types if isinstance(types, list) else [types])):
        raise ValueError(f"a `type` is none of {', '.join(_TYPES)}")
    if not str(schema.get("$ref", "#")).startswith("#"):
        raise ValueError("a `$ref` must begin with #, since nothing is fetched")
    for inner in _within(schema):
        if isinstance(inner, dict):
            _checked(inner, depth + 1)
    return schema


def _of_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise ValueError("a function's parameters are of type object")
    return schema


Schema = Annotated[dict[str, Any], AfterValidator(lambda schema: _checked(schema))]
Name = Annotated[str, Field(pattern="^[A-Za-z0-9_.-]{1,128}$")]


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Annotated[Schema, AfterValidator(_of_an_object)] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Tools = Field(min_length=1)


class ChosenTools(Fields):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _fit_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise Fault(self.type, "the one field that this type has")
        return self

    @property
    def names(self) -> set[str]:
        allowed = [tool.function for tool in self.allowed_tools.tools] if self.allowed_tools else []
        return {function.name for function in (self.function, *allowed) if function}


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], TEXT] | Annotated[ChosenTools, OTHER], BY_KIND
]


class JsonSchema(Fields):
    model_config = ConfigDict(serialize_by_alias=True)

    name: str | None = None
    description: str | None = None
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _fit_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Fault("json_schema", "goes with the type json_schema, and with no other")
        return self


def check_together(tools: list[Tool], choice: ToolChoice, answer: ResponseFormat | None) -> None:
    names = {tool.function.name for tool in tools}
    if len(names) < len(tools):
        raise Fault("tools", "two have the same name")
    if choice == "required" and not tools:
        raise Fault("tool_choice", "requires a call, and there are no `tools`")
    if isinstance(choice, ChosenTools) and not choice.names <= names:
        raise Fault("tool_choice", "names a function that is not among `tools`")
    parts = [part for part in (*tools, answer) if part]
    if sum(len(part.model_dump_json(exclude_unset=True).encode()) for part in parts) > MAX_BYTES:
        cause = f"`tools` and `response_format` may have {MAX_BYTES:,} bytes together"
        raise Fault("tools" if tools else "response_format", cause)
