"""Clearing away what a removed or blocked key leaves: its keys, cache and adapters.

The state refuses the key first, and marks it as leaving until all that is gone. So neither a crash
nor an engine that hangs can leave the job half done for long.
"""

import logging
import shutil
import sqlite3
from contextlib import suppress

import gevent
from gevent.lock import Semaphore

from keyturn.errors import ApiError
from keyturn.gateway.aside import aside
from keyturn.gateway.state import State
from keyturn.runtime import Runtime, call

EVICT_SECONDS = 20
RETRY_SECONDS = 3

log = logging.getLogger("keyturn")


class Departures:
    def __init__(self, runtime: Runtime, state: State) -> None:
        self._runtime, self._state = runtime, state
        self.lock = Semaphore()  # whoever lets a key back in holds it, or might lose its adapters

    def watch(self) -> None:
        while True:
            gevent.sleep(RETRY_SECONDS)
            self.finish()

    def finish(self) -> bool:
        """Whether nothing is left for later."""
        failure: Exception | None = None
        try:
            leaving = self._state.db.execute("SELECT id FROM tenants WHERE leaving").fetchall()
            for (tenant,) in leaving:
                try:
                    self.see_off(tenant)
                except OSError as error:  # one bad folder must not keep the others' keys loaded
                    failure = error
        except ApiError:
            return False
        except sqlite3.Error as error:
            failure = error
        if failure:
            log.error("cannot clear away a tenant that has left", exc_info=failure)
        return not failure

    def see_off(self, tenant: str) -> None:
        with self.lock:
            if self._state.account(tenant):
                return
            self._mark(tenant, leaving=True)
            # The host can edit the state, and this name becomes part of a route and a path.
            if tenant.isascii() and tenant.isalnum():
                call(self._runtime.engine, f"/evict/{tenant}", b"", timeout=EVICT_SECONDS)
                self._delete_adapters(tenant)
            self._mark(tenant, leaving=False)

    def _delete_adapters(self, tenant: str) -> None:
        def delete() -> None:
            with suppress(FileNotFoundError):
                shutil.rmtree(self._runtime.adapters / tenant)

        aside(delete)

    def _mark(self, tenant: str, *, leaving: bool) -> None:
        with self._state.db as db:
            db.execute(
                "UPDATE tenants SET leaving = ?1 WHERE id = ?2 AND leaving != ?1", (leaving, tenant)
            )
