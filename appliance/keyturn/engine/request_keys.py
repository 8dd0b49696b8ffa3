"""The worker's keys: all tenants' on the host, and on the device only running requests'."""

import secrets
from collections.abc import Iterable

from keyturn.engine.ticket import SHARED
from keyturn_kernels.interface import NO_KEY
from keyturn_kernels.keys import KEY_BYTES, KeyTable


class RequestKeys:
    """The table has a row for each request that can run at once, whatever the tenant count, and
    a last one for the appliance's key, under which shared blocks lie."""

    def __init__(self, table: KeyTable) -> None:
        self.table, self.shared_row = table, len(table.words) - 1
        self._keys = {SHARED: secrets.token_bytes(KEY_BYTES)}
        self._handles: dict[int, str] = {}
        self._shared_tokens: dict[int, int] = {}
        table.assign(self.shared_row, self._keys[SHARED])

    def load(self, handle: str, key: bytes) -> None:
        self._keys[handle] = key

    def key_of(self, handle: str) -> bytes | None:
        return self._keys.get(handle)

    def drop(self, handle: str) -> None:
        self._keys.pop(handle, None)
        for row in [row for row, held in self._handles.items() if held == handle]:
            self.wipe(row)

    def assign(self, row: int, handle: str, shared_tokens: int) -> None:
        self.wipe(row)
        if key := self._keys.get(handle):
            self.table.assign(row, key)
            self._handles[row], self._shared_tokens[row] = handle, shared_tokens

    def wipe(self, row: int) -> None:
        if self._handles.pop(row, None) is not None:
            del self._shared_tokens[row]
            self.table.wipe(row)

    def key_rows(self, rows: Iterable[int]) -> list[int]:
        """The keyring ends a request before its key goes. Should one run without a key all the
        same, raising would end the engine for everyone, so it is padding: it touches no block."""
        return [row if row in self._handles else NO_KEY for row in rows]

    def shared_tokens(self, key_rows: Iterable[int]) -> list[int]:
        return [self._shared_tokens.get(row, 0) for row in key_rows]
