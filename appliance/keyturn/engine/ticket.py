"""What the scheduler and the worker are told of a request. None of it comes from the caller."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from keyturn_policies.sharing import PRIVATE, Member

SHARED = "shared"  # the handle of the appliance's own key


@dataclass(frozen=True, slots=True)
class Ticket:
    handle: str  # names the request's key, and is no secret
    member: Member = PRIVATE
    eligible: Sequence[str] = ()  # the items with which its prompt may begin in the pool
    weight: float = 1
    parked_mib: int | None = None
    tenant: str = ""

    @property
    def sender(self) -> str:
        """Whose turns it takes. A rotation changes the handle, and must clear no debt."""
        return self.tenant or self.handle

    def fields(self, *partition: str | None) -> dict[str, Any]:
        """For vLLM's request. Its own blocks hit only under the same handle and partition."""
        salt = hashlib.sha256(json.dumps([self.handle, *partition]).encode()).hexdigest()
        return {"cache_salt": salt, "vllm_xargs": self.arguments()}

    def arguments(self) -> dict[str, Any]:
        return {
            "keyturn_key": self.handle,
            "keyturn_catalogue": int(self.member.catalogue),
            "keyturn_pool": int(self.member.pool),
            "keyturn_sponsor": self.member.sponsor or "",
            "keyturn_eligible": list(self.eligible),
            "keyturn_weight": self.weight,
            "keyturn_parked_mib": -1 if self.parked_mib is None else self.parked_mib,
            "keyturn_tenant": self.tenant,
        }

    @classmethod
    def of(cls, arguments: dict[str, Any] | None) -> Self:
        if not arguments:  # vLLM's warm-up
            return cls("")
        reads = bool(arguments["keyturn_catalogue"]), bool(arguments["keyturn_pool"])
        member = Member(*reads, arguments["keyturn_sponsor"] or None)
        parked_mib = arguments["keyturn_parked_mib"]  # vLLM takes no null here
        plan = arguments["keyturn_weight"], None if parked_mib < 0 else parked_mib
        handle, eligible = arguments["keyturn_key"], arguments["keyturn_eligible"]
        return cls(handle, member, eligible, *plan, arguments["keyturn_tenant"])
