"""The worker's keys: all tenants' on the host, and on the device only running requests'."""

from collections.abc import Iterable

from keyturn_kernels.interface import NO_KEY
from keyturn_kernels.keys import KeyTable


class RequestKeys:
    """The table has a row for each request that can run at once, whatever the tenant count."""

    def __init__(self, table: KeyTable) -> None:
        self.table = table
        self._keys: dict[str, bytes] = {}
        self._handles: dict[int, str] = {}

    def load(self, handle: str, key: bytes) -> None:
        self._keys[handle] = key

    def drop(self, handle: str) -> None:
        self._keys.pop(handle, None)
        for row in [row for row, held in self._handles.items() if held == handle]:
            self.wipe(row)

    def assign(self, row: int, handle: str) -> None:
        self.wipe(row)
        if key := self._keys.get(handle):
            self.table.assign(row, key)
            self._handles[row] = handle

    def wipe(self, row: int) -> None:
        if self._handles.pop(row, None) is not None:
            self.table.wipe(row)

    def key_rows(self, rows: Iterable[int]) -> list[int]:
        """The keyring ends a request before its key goes. Should one run without a key all the
        same, raising would end the engine for everyone, so it is padding: it touches no block."""
        return [row if row in self._handles else NO_KEY for row in rows]
