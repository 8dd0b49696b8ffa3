"""The operator's switch for the pool. The attested q is a ceiling, so it needs no new evidence."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from keyturn.errors import ApiError
from keyturn.files import exists


class Switch:
    """A stop outlasts a restart as an empty file, which a full disk can mostly still take."""

    def __init__(self, tell_core: Callable[[bool], Awaitable[None]], stopped: Path) -> None:
        self._tell_core, self._stopped, self._turning = tell_core, stopped, asyncio.Lock()
        self.pooling = not exists(stopped)

    async def turn(self, pooling: bool) -> None:
        async with self._turning:
            await self._tell_core(pooling)
            self.pooling = pooling
            try:
                self._stopped.unlink(missing_ok=True) if pooling else self._stopped.touch()
            except OSError as error:
                message = (
                    f"Pooling has {'resumed' if pooling else 'stopped'}, but only until the engine "
                    f"restarts: the disk failed ({error.strerror})."
                )
                raise ApiError(503, "state_unavailable", message) from None
