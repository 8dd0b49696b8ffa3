"""A prefill's cached context: gathered and unsealed in one pass, but left rotated."""

import numpy as np
from numba import njit, prange

from keyturn_kernels.cpu.chacha import Words
from keyturn_kernels.cpu.rotation import Integers
from keyturn_kernels.cpu.rows import Format, Pool, copy, open_page


@njit(cache=True, parallel=True)
def gather(
    pool: Pool, form: Format, blocks: Integers, key_row: int, start: int, out: Words
) -> None:
    """Fills `[kv_heads, rows, row_words]` from position `start` on."""
    heads, end = len(out), start + out.shape[1]
    for page in prange(start // form.block_size * heads, -(-end // form.block_size) * heads):
        block, head = divmod(int(np.int64(page)), heads)  # numba counts without a sign
        position = max(start, block * form.block_size)
        target = out[head, position - start :]
        rows = open_page(pool, form, blocks, head, key_row, position, end, target)
        if not form.sealed:
            copy(rows, target)
