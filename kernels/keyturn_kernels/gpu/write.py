"""Rotate, round, seal and store in one kernel, with a program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from keyturn_kernels.gpu.arguments import (
    NO_KEY,
    Pool,
    Step,
    load,
    locate,
    pool_of,
    step_of,
    strided,
)
from keyturn_kernels.gpu.chacha import in_order, keystream, load_key
from keyturn_kernels.gpu.geometry import geometry_of
from keyturn_kernels.gpu.rows import addresses, elements, rotate
from keyturn_kernels.interface import Batch, Cache
from keyturn_kernels.layout import NONCE_STEP

_NONCE_STEP = tl.constexpr(NONCE_STEP)


def write(cache: Cache, batch: Batch, first: Tensor, second: Tensor) -> None:
    kv_heads = cache.pages.shape[1]
    head_tile = min(triton.next_power_of_2(kv_heads), 8)
    _write[len(batch.slots), triton.cdiv(kv_heads, head_tile)](
        pool_of(cache),
        cache.keys.counter,
        cache.layer,
        step_of(batch),
        len(batch.lengths),
        batch.slots,
        (strided(first), strided(second)),
        form=geometry_of(cache.layout, kv_heads),
        head_tile=head_tile,
        decoding=batch.decoding,
        sharing=batch.shared is not None,
        num_warps=2,
    )


@triton.jit(do_not_specialize=["layer", "sequences"])
def _write(
    pool: Pool,
    counter: tl.tensor,
    layer: tl.tensor,
    step: Step,
    sequences: tl.tensor,
    slots: tl.tensor,
    parts: tl.tuple,
    form: tl.constexpr,
    head_tile: tl.constexpr,
    decoding: tl.constexpr,
    sharing: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot = tl.load(slots + token)
    sequence, position, key_row = locate(step, sequences, token, decoding)
    if (slot < 0) | (key_row == NO_KEY):
        return
    if sharing:
        is_shared = position < tl.load(step.shared_lengths + sequence)
        key_row = tl.where(is_shared, tl.load(step.shared_key_rows + sequence), key_row)

    heads = tl.program_id(1) * head_tile + tl.arange(0, head_tile)
    real = heads < form.kv_heads
    rows, trailer = addresses(pool, slot // form.block_size, heads, slot % form.block_size, form)
    if form.sealed:
        # Drawn here, on the device, so that a replayed CUDA graph draws new ones.
        first = tl.atomic_add(counter, head_tile * _NONCE_STEP, sem="relaxed")
        nonces = first + tl.arange(0, head_tile) * _NONCE_STEP
        tl.store(trailer, nonces, real)
        key = load_key(pool.keys, key_row)

    for i in tl.static_range(2):
        columns = tl.arange(0, form.parts[i].padded)
        inside = real[:, None] & (columns < form.parts[i].size)[None, :]
        values = load(parts[i], token, heads, columns, inside).to(tl.float32)
        values = rotate(values, pool, key_row, form, i, False)
        values = tl.clamp(values, -form.largest, form.largest).to(form.stored)
        if form.sealed:
            blocks = form.parts[i].counter + tl.arange(0, form.parts[i].blocks)
            stream = keystream(key, layer, tl.ravel(nonces[:, None] + blocks[None, :]), form.rounds)
            stream = elements(in_order(stream, head_tile), form.itemsize)
            values = values.to(stream.dtype, bitcast=True) ^ stream
        place = rows.to(tl.pointer_type(values.dtype))[:, None] + form.parts[i].start
        tl.store(place + columns[None, :], values, inside)
