"""ChaCha in Triton. Each thread keeps whole blocks in its registers."""

import triton
import triton.language as tl

from keyturn_kernels.chacha import CONSTANTS

_C0, _C1, _C2, _C3 = map(tl.constexpr, CONSTANTS)


@triton.jit
def load_key(words: tl.tensor, key_row: tl.tensor) -> tl.tuple:
    key = ()
    for i in tl.static_range(8):
        key += (tl.load(words + key_row * 8 + i).to(tl.uint32),)
    return key


@triton.jit
def keystream(
    key: tl.tuple, layer: tl.tensor, numbers: tl.tensor, rounds: tl.constexpr
) -> tl.tuple:
    """The blocks with these 64-bit numbers, as four quarters of `[blocks, 4]` words."""
    zero = tl.full(numbers.shape, 0, tl.uint32)
    s0, s1, s2, s3 = zero + _C0, zero + _C1, zero + _C2, zero + _C3
    s4, s5, s6, s7 = zero + key[0], zero + key[1], zero + key[2], zero + key[3]
    s8, s9, s10, s11 = zero + key[4], zero + key[5], zero + key[6], zero + key[7]
    s12, s13 = numbers.to(tl.uint32), (numbers >> 32).to(tl.uint32)
    s14, s15 = zero + layer.to(tl.uint32), zero

    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, x10, x11, x12, x13, x14, x15 = s8, s9, s10, s11, s12, s13, s14, s15
    for _ in tl.static_range(rounds // 2):
        x0, x4, x8, x12 = _quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)

    return (
        interleave(x0 + s0, x1 + s1, x2 + s2, x3 + s3),
        interleave(x4 + s4, x5 + s5, x6 + s6, x7 + s7),
        interleave(x8 + s8, x9 + s9, x10 + s10, x11 + s11),
        interleave(x12 + s12, x13 + s13, x14 + s14, x15 + s15),
    )


@triton.jit
def in_order(quarters: tl.tuple, rows: tl.constexpr) -> tl.tensor:
    """The blocks' words, one block after another, in this many rows."""
    words = interleave(quarters[0], quarters[1], quarters[2], quarters[3]).permute(0, 2, 1)
    return words.reshape(rows, 16 * words.shape[0] // rows)


@triton.jit
def interleave(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Along a new last axis, within each thread's registers."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(*a.shape, 4)


@triton.jit
def _quarter_round(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    a += b
    d ^= a
    d = d << 16 | d >> 16
    c += d
    b ^= c
    b = b << 12 | b >> 20
    a += b
    d ^= a
    d = d << 8 | d >> 24
    c += d
    b ^= c
    return a, b << 7 | b >> 25, c, d
