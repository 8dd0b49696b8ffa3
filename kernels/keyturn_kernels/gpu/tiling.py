"""Tile sizes for an H100, chosen from compiled register and shared memory counts."""

from dataclasses import dataclass

from keyturn_kernels.layout import Layout

MULTIPROCESSORS = 132


@dataclass(frozen=True)
class Tiling:
    queries: int
    rows: int
    warps: int
    stages: int
    resident: int = 1  # programs that fit on a multiprocessor at once

    def budget(self, kv_heads: int) -> int:
        """A head's share of the programs that fill the device once."""
        return max(MULTIPROCESSORS * self.resident // kv_heads, 1)


def for_decode(layout: Layout, group: int) -> Tiling:
    queries, is_wide = 8 if group <= 8 else 16, layout.width > 256
    if not layout.sealed:  # with no ChaCha to hide them, loads have to run ahead
        return Tiling(queries, 32 if is_wide else 64, 4, 3, 3)
    # Narrow rows come in longer tiles, or some threads would have no ChaCha block of their own.
    rows = 128 if layout.width <= 128 else 64
    return Tiling(queries, rows, 4, 1, 2 if is_wide else 3)


def for_context(layout: Layout) -> Tiling:
    """Each tile of queries unseals the context again, so it is as large as registers allow."""
    if layout.value_size > 256:
        return Tiling(64, 64, 8, 1)
    return Tiling(128, 64, 8, 1 if layout.sealed else 2)


def for_new_tokens(value_size: int) -> Tiling:
    return Tiling(128, 64, 8, 3 if value_size <= 128 else 2)
