"""What the models of a request's body have in common."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

T = TypeVar("T")  # pydantic would ignore `exclude` in a `type` statement
Dropped = Annotated[T | None, Field(exclude=True)]  # checked, and kept from the engine


class Fault(ValueError):
    """In a field below the model whose check has found it."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(cause)
        self.place = place


def _kind(value: Any) -> str:
    return "<text>" if isinstance(value, str) else "<other>"


# A union that these tell apart reports the faults of one branch, and not of both.
TEXT, OTHER, BY_KIND = Tag("<text>"), Tag("<other>"), Discriminator(_kind)


def _allow_empty(schema: dict[str, Any]) -> None:
    """Tells the OpenAPI file of `_drop_empty`."""
    schema["additionalProperties"] = {"enum": [None, []]}
    null, fields = {"type": "null"}, schema["properties"]
    for name in fields.keys() - schema.get("required", []):
        if null not in fields[name].get("anyOf", []):
            fields[name] = {"anyOf": [fields[name], null]}


class Fields(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        cache_strings=False,  # the cache is the process's, and would hold every tenant's text
        json_schema_extra=_allow_empty,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, fields: Any) -> Any:
        """Clients send null for what they do not use, and echo replies with `annotations: []`."""
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.__pydantic_fields__.items()}
        given = {
            name: value
            for name, value in fields.items()
            if value is not None and (value != [] or name in known)
        }
        # One unknown field is enough to name. A million would each get an error of its own.
        unknown = [name for name in given if name not in known]
        for name in unknown[1:]:
            del given[name]
        return given
