"""Sealed attention beside the same kernels unprotected, and beside torch's best attention.

Run as `make bench-kernels`. On a GPU it needs only torch and triton, and times CUDA graphs.
Without one it times the CPU kernels on smaller shapes. The last line is JSON.
"""

import json
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.timing import medians_ms
from keyturn_kernels.attention import Attention
from keyturn_kernels.interface import Batch, Cache
from keyturn_kernels.keys import KeyTable
from keyturn_kernels.layout import Layout

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
BATCHES, CONTEXTS = ((1, 16, 64), (512, 2048, 16384)) if ON_GPU else ((1, 16), (512, 2048))
POOL_BYTES = 1 << (30 if ON_GPU else 28)  # layers take turns over this much, so none stays cached
HEAD_SIZE = 128  # of Moonlight's heads, once expanded from the latent


@dataclass(frozen=True)
class Model:
    layers: int
    heads: int
    kv_heads: int
    layout: Layout


MOONLIGHT = Model(27, 16, 1, Layout((512, 64), BF16, latent=True))
GROUPED = (
    Model(32, 32, 8, Layout((128, 128), BF16))
    if ON_GPU
    else Model(30, 9, 3, Layout((64, 64), BF16))
)
MODELS = {"moonlight": MOONLIGHT, "llama-3-8b" if ON_GPU else "smollm2": GROUPED}


def random(*shape):
    return torch.randn(shape, dtype=BF16, device=DEVICE)


def kernels():
    if ON_GPU:
        from keyturn_kernels.gpu import Gpu as Kernels
    else:
        from keyturn_kernels.cpu import Cpu as Kernels
    return Kernels()


def copies(tensor, layers):
    count = min(layers, -(-POOL_BYTES // tensor.nbytes))
    return [tensor, *(tensor.clone() for _ in range(count - 1))]


def every_layer(model, pools, run):
    """One step of the whole model. On a GPU, as a graph that is waited for."""

    def step():
        for layer in range(model.layers):
            run(pools[layer % len(pools)])

    run(pools[0])
    if not ON_GPU:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda: (graph.replay(), torch.cuda.synchronize(), step)  # `step` keeps the tensors


def ours(model, layout, batch_size, context, new):
    """Writes the new rows and attends, with scattered blocks and a key for each sequence."""
    keys = KeyTable(1, batch_size, layout.width, DEVICE)
    each = context // layout.block_size
    blocks = torch.randperm(batch_size * each, device=DEVICE).int().view(batch_size, each)
    pages = blocks.new_empty(blocks.numel(), model.kv_heads, layout.page_bytes, dtype=torch.uint8)
    attention = Attention(kernels(), Cache(pages, layout, keys, 0), layout.key_size**-0.5)
    parts = random(context, model.kv_heads, layout.width).tensor_split(layout.sizes[:1], -1)
    for row in range(batch_size):
        keys.assign(row, bytes([row]) * 32)
        whole = Batch.of([range(context)], blocks[row, None], [row], layout.block_size)
        attention.write(whole, *parts)

    chunks = [range(context - new, context)] * batch_size
    batch = Batch.of(chunks, blocks, range(batch_size), layout.block_size)
    parts = [part[: batch_size * new] for part in parts]
    method, size, others = Attention.prefill, layout.key_size, parts
    if new == 1:
        method, others = Attention.decode, []
    elif layout.latent:
        method, size = Attention.prefill_latent, HEAD_SIZE + layout.sizes[1]
        others = [*parts, *random(2, model.heads, layout.sizes[0], HEAD_SIZE) / 23]
    queries = random(batch_size * new, model.heads, size)

    def run(layer):
        layer.write(batch, *parts)
        return method(layer, batch, queries, *others)

    assert run(attention).isfinite().all()
    caches = [replace(attention.cache, pages=pool) for pool in copies(pages, model.layers)]
    return every_layer(model, [replace(attention, cache=cache) for cache in caches], run)


def torchs(model, batch_size, context, new):
    """Each way that torch can do it, over contiguous bfloat16 rows and with nothing to write."""
    layout = model.layout
    pools = copies(random(batch_size, model.kv_heads, context, layout.width), model.layers)

    def stored(rows):
        return rows[..., : layout.key_size], rows.narrow(-1, layout.value_start, layout.value_size)

    def expanded(rows):
        keys, values = (rows[..., : layout.sizes[0]] @ up for up in ups)
        positional = rows[..., layout.sizes[0] :].expand(-1, model.heads, -1, -1)
        return torch.cat([keys, positional], -1), values

    def fused(backend, rows):
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(queries, *keys_and_values(rows), **options)

    def unfused(rows):
        keys, values = stored(rows)
        return (queries @ keys.mT).softmax(-1) @ values

    backends = (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    )
    ways = {backend.name.lower(): partial(fused, backend) for backend in backends}
    keys_and_values, size, options = stored, layout.key_size, {}
    if new == 1:  # a group's heads pose as a run of queries, so that each row is read once
        queries = random(batch_size, model.kv_heads, model.heads // model.kv_heads, size)
        ways["matmul"] = unfused
    else:
        options = {"enable_gqa": not layout.latent, "attn_mask": causal_lower_right(new, context)}
        if layout.latent:
            keys_and_values, size = expanded, HEAD_SIZE + layout.sizes[1]
            ups = random(2, model.heads, layout.sizes[0], HEAD_SIZE) / 23
        queries = random(batch_size, model.heads, new, size)
        if not ON_GPU:
            ways["math"] = partial(fused, SDPBackend.MATH)

    steps = {}
    for name, way in ways.items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            steps[f"torch {name}"] = every_layer(model, pools, way)  # unless it refuses the shape
    return steps


def measure(name, dtype, batch_size, context, new):
    model = MODELS[name] if ON_GPU or new == 1 else replace(MODELS[name], layers=1)
    layouts = {mode: replace(model.layout, dtype=dtype, mode=mode) for mode in ("sealed", "off")}
    steps = {mode: ours(model, x, batch_size, context, new) for mode, x in layouts.items()}
    times = medians_ms(steps | torchs(model, batch_size, context, new), 20 if ON_GPU else 5)
    sealed = times.pop("sealed")
    baseline = min(times, key=times.get)
    read = model.layers * batch_size * context * model.kv_heads * layouts["sealed"].token_bytes
    row = {
        "model": name,
        "cache": str(dtype).removeprefix("torch."),
        "layers": model.layers,
        "batch": batch_size,
        "context": context,
        "new": new,
        "sealed_ms": sealed,
        "off_ms": times["off"],
        "torch_ms": min((ms for way, ms in times.items() if way != "off"), default=None),
        "baseline": baseline,
        "added_ms": round(sealed - times[baseline], 3),
        "read_gb_s": round(read / sealed / 1e6, 1) if new == 1 else None,
    }
    print("  ".join(f"{key} {value}" for key, value in row.items()), flush=True)
    return row


def bandwidth_gb_s():
    """The better of a copy, counting both ways, and a sum."""
    source, model = torch.ones(POOL_BYTES // 4, device=DEVICE), replace(MOONLIGHT, layers=8)
    ways = {2: torch.empty_like(source).copy_, 1: torch.sum}
    times = medians_ms({n: every_layer(model, [source], way) for n, way in ways.items()}, 5)
    return round(max(n * model.layers * POOL_BYTES / ms / 1e6 for n, ms in times.items()), 1)


def main():
    decodes = product(MODELS, (BF16, FP8), BATCHES, CONTEXTS, [1])
    prefills = [
        (name, BF16, 1, context, new)
        for name, context in product(MODELS, CONTEXTS)
        for new in sorted({512, context})
    ]
    rows = [measure(*case) for case in [*decodes, *prefills]]

    def moonlight(*shape):
        return next(r for r in rows if (r["batch"], r["context"], r["new"]) == shape)

    off = replace(MOONLIGHT.layout, mode="off")
    results = {
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "torch": torch.__version__,
        "bandwidth_gb_s": (bandwidth := bandwidth_gb_s()),
        "capacity_lost": round(1 - off.page_bytes / MOONLIGHT.layout.page_bytes, 4),
        "decode_added_ms": moonlight(16, 2048, 1)["added_ms"] if ON_GPU else None,
        "prefill_added_ms": moonlight(1, 2048, 2048)["added_ms"] if ON_GPU else None,
        "read_share": round(moonlight(64, 16384, 1)["read_gb_s"] / bandwidth, 3)
        if ON_GPU
        else None,
        "rows": rows,
    }
    if not ON_GPU:
        print("There is no GPU, so the three GPU figures are null.")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
