"""Keys as the kernels use them, in tables that are allocated once and changed in place."""

import hashlib
import hmac
import secrets

import torch

from keyturn_kernels.rotation import FLIPS

KEY_BYTES = 32


class KeyTable:
    """Rows of cipher keys and rotation signs, and the counter from which all nonces come.

    The counter starts at zero, so each table salts its cipher keys anew: no other table, in this
    process or another, can repeat a keystream. Nor can it read what this one wrote. Never copy a
    table, and write through it from one CPU thread at a time.
    """

    def __init__(self, layers: int, rows: int, width: int, device: torch.device | str) -> None:
        self._salt = secrets.token_bytes(32)
        self.counter = torch.zeros(1, dtype=torch.int64, device=device)
        self.words = torch.zeros(rows, KEY_BYTES // 4, dtype=torch.int32, device=device)
        self.signs = torch.zeros(layers, rows, FLIPS, width, dtype=torch.int8, device=device)

    def assign(self, row: int, key: bytes) -> None:
        if len(key) != KEY_BYTES:
            raise ValueError(f"a cache key has {KEY_BYTES} bytes")
        words = hmac.digest(key, b"keyturn seal v1" + self._salt, "sha256")
        self.words[row].copy_(_tensor(words, torch.int32), non_blocking=True)
        signs = self.signs[:, row]
        stream = hashlib.shake_256(b"keyturn rotation v1" + key).digest(signs.numel())
        flips = 1 - 2 * (_tensor(stream, torch.int8) & 1)
        signs.copy_(flips.view(signs.shape), non_blocking=True)

    def wipe(self, row: int) -> None:
        """Zero signs rotate everything to zero, so a write under a wiped row stores no secret."""
        self.signs[:, row].zero_()
        self.words[row].zero_()


def _tensor(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)
