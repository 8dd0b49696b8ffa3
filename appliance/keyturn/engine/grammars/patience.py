"""How long the engine will wait for a tenant's grammars."""

import time
from collections.abc import Callable

SHARE = 1 / 20  # of the engine's time
CREDIT_SECONDS = 0.02


class Patience:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._repaid_at: dict[str, float] = {}

    def will_wait_for(self, tenant: str) -> bool:
        return self._repaid_at.get(tenant, 0) <= self._clock() + CREDIT_SECONDS / SHARE

    def has_waited(self, tenant: str, seconds: float) -> None:
        now = self._clock()
        self._repaid_at[tenant] = max(self._repaid_at.get(tenant, now), now) + seconds / SHARE

    def forget_repaid(self) -> None:
        now = self._clock()
        self._repaid_at = {tenant: at for tenant, at in self._repaid_at.items() if at > now}
