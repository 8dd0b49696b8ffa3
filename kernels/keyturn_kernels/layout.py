"""How rows lie in a page of the cache.

A row is one token of one head, in two parts: K and V, or in latent attention (MLA) the latent and
the positional part. A page is `block_size` rows and then, if sealed, their nonces. Keeping those
at the end leaves the rows aligned, and a page still moves as one run of bytes.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

Mode = Literal["sealed", "rotated", "off"]

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
NONCE_BYTES = 8
CHACHA_BYTES = 64
NONCE_STEP = (
    256  # a nonce is the first of this many ChaCha block numbers, which are its row's alone
)


@dataclass(frozen=True)
class Layout:
    sizes: tuple[int, int]
    dtype: torch.dtype
    mode: Mode = "sealed"
    latent: bool = False  # then the whole row is the key, and its first part is the value
    block_size: int = 16
    rounds: int = 12

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(f"the mode must be one of {get_args(Mode)}")
        if self.dtype not in DTYPES:
            raise ValueError(f"the cache's type must be one of {DTYPES}")
        if any(size <= 0 or size % 4 for size in (*self.sizes, self.block_size)):
            raise ValueError("head sizes and the block size must be multiples of 4")
        if self.row_bytes > (NONCE_STEP - 1) * CHACHA_BYTES:
            raise ValueError("a row this wide would run into the next row's keystream")
        if self.rounds < 12 or self.rounds % 2:
            raise ValueError("ChaCha needs an even number of rounds, 12 or more")

    @property
    def sealed(self) -> bool:
        return self.mode == "sealed"

    @property
    def rotated(self) -> bool:
        return self.mode != "off"

    @property
    def width(self) -> int:
        return sum(self.sizes)

    @property
    def key_size(self) -> int:
        return self.width if self.latent else self.sizes[0]

    @property
    def value_start(self) -> int:
        return 0 if self.latent else self.sizes[0]

    @property
    def value_size(self) -> int:
        return self.sizes[0 if self.latent else 1]

    @property
    def largest(self) -> float:
        """Larger magnitudes are stored as this one."""
        return torch.finfo(self.dtype).max

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return self.row_bytes + NONCE_BYTES * self.sealed

    @property
    def page_bytes(self) -> int:
        return self.block_size * self.token_bytes

    @property
    def second_counter(self) -> int:
        """The second part's keystream starts with a ChaCha block of its own: this one."""
        return -(-self.sizes[0] * self.dtype.itemsize // CHACHA_BYTES)
