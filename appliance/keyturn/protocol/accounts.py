"""The arguments and answers of the orders that manage tenants and plans."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, RootModel, model_validator

from keyturn.protocol.names import Name
from keyturn_attestation.claims import Document
from keyturn_policies.plans import Plan

MAX_NAMES = 5000  # in one order
MAX_PLANS = 256


class PlanBook(RootModel[Annotated[dict[Name, Plan], Field(min_length=1, max_length=MAX_PLANS)]]):
    """The plans' file. Names are kept in lower case, and match in any."""

    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="after")
    def _fold_names(self) -> Self:
        folded = {name.lower(): plan for name, plan in self.root.items()}
        if len(folded) < len(self.root):
            raise ValueError("two plans have the same name, but for its letter case")
        self.root = folded
        return self


class PlansArguments(Document):
    # A PlanBook's JSON, since a signed document holds few objects. None only asks.
    plans: str | None = Field(default=None, max_length=1 << 17)


class Plans(Document):
    plans: dict[str, Plan]


class Assignment(Document):
    name: Name
    plan: Name


class Names(Document):
    names: list[Name] = Field(min_length=1, max_length=MAX_NAMES)


class Removed(Names):
    cleared: bool  # False: their keys and adapters go as soon as the engine answers


class ReinviteArguments(Document):
    name: Name
    invite: str = Field(pattern="^[0-9a-f]{32}$")


class Listed(Document):
    name: str
    status: Literal["active", "suspended", "reinvited"]
    plan: str
    plan_defined: bool  # if not, `default` applies
    account: str
    id: str | None  # of its key; None until a reinvite is used


class Reinvited(Document):
    tenant: Listed
    cleared: bool


class TenantsArguments(Document):
    after: str = Field(default="", max_length=64)


class Tenants(Document):
    tenants: list[Listed]  # the next ones by name, or none at the end
