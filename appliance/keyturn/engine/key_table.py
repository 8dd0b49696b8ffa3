"""The worker's keys: all tenants' on the host, and on the device only running requests'."""

import secrets

import torch

from keyturn_kernels.rotation import FLIPS, KEY_BYTES, derive_signs


class KeyTable:
    """The device has a row for each request that can run at once, whatever the tenant count."""

    def __init__(self, layers: int, rows: int, head_size: int, device: torch.device) -> None:
        self._keys: dict[str, bytes] = {}
        self.signs = torch.zeros(layers, rows, 2, FLIPS, head_size, dtype=torch.int8, device=device)

    def load(self, handle: str, key: bytes) -> None:
        self._keys[handle] = key

    def assign(self, row: int, handle: str) -> None:
        # The keyring admits no request without a key. Should one come all the same, raising here
        # would end the engine for everyone, so it works under a key that nobody has.
        key = self._keys.get(handle) or secrets.token_bytes(KEY_BYTES)
        self.signs[:, row] = derive_signs(key, len(self.signs), self.signs.shape[-1])

    def wipe(self, row: int) -> None:
        self.signs[:, row] = 0
