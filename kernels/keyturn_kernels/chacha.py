"""ChaCha as in RFC 8439, with a choice of rounds, in plain torch."""

import torch
from torch import Tensor

CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
DOUBLE_ROUND = (
    *((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)),
    *((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)),
)


def quarter_round(a: int, b: int, c: int, d: int) -> tuple[tuple[int, int, int, int], ...]:
    """Four steps, each: the word that grows, the word added, the word mixed, its rotation."""
    return (a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)


def keystream(key: Tensor, layer: int, nonces: Tensor, blocks: int, rounds: int) -> Tensor:
    """`[..., 64 * blocks]` bytes for eight int32 key words and `[...]` int64 nonces.

    The RFC's counter and nonce are, in little-endian order, a row's nonce and the layer as 64 bits
    each. A nonce's low bits are zero, so that counting its blocks never carries.
    """
    start = key.new_empty(16, *nonces.shape, blocks)
    fields = start.movedim(0, -1)
    fields[..., :4] = key.new_tensor(CONSTANTS)
    fields[..., 4:12] = key
    fields[..., 12] = (nonces[..., None] + torch.arange(blocks, device=key.device)).int()
    fields[..., 13] = (nonces[..., None] >> 32).int()
    fields[..., 14:] = key.new_tensor([layer, 0])

    x = start.clone()
    for words in DOUBLE_ROUND * (rounds // 2):
        for grown, added, mixed, bits in quarter_round(*words):
            x[grown] += x[added]
            word = x[mixed] ^ x[grown]
            x[mixed] = word << bits | (word >> 32 - bits) & ((1 << bits) - 1)
    return (x + start).movedim(0, -1).flatten(-2).contiguous().view(torch.uint8)
