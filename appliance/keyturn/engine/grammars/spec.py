"""A request's grammar, as it travels from the server to its matcher."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

ARGUMENT = "keyturn_grammar"  # among a request's extra arguments
REFUSAL = "The schema cannot be enforced. "  # followed by the field's name, a colon and the cause


@dataclass(frozen=True)
class Schema:
    param: str  # the field that holds it
    schema: dict[str, Any]
    # The least that will do: all of it, the keywords that the matcher knows, or any JSON object.
    least: Literal["all", "known", "object"]


@dataclass(frozen=True)
class Spec:
    lark: str  # in which `@s0` stands for the first schema
    schemas: list[Schema]

    def dumps(self) -> str:
        return json.dumps({"lark": self.lark, "schemas": list(map(vars, self.schemas))})

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(fields["lark"], [Schema(**each) for each in fields["schemas"]])


@dataclass(frozen=True)
class Allowance:
    """What one matcher may use, after which the kernel ends it. Seconds are of CPU time."""

    compile_seconds: float = 5
    token_seconds: float = 0.25
    mib: int = 256


@dataclass(frozen=True)
class Setup:
    """All that matchers have in common."""

    tokenizer: str  # as tokenizer.json
    size: int  # of the model's vocabulary, which may be padded
    markers: list[str]  # special tokens that a grammar may spell out
    allowance: Allowance = Allowance()

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"allowance": Allowance(**fields["allowance"])})
