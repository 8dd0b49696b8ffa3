"""Every set of kernels against attention over plain rows, and against the reference."""

import random
from dataclasses import replace

import pytest
import torch

from keyturn_kernels.interface import NO_KEY
from keyturn_kernels.layout import NONCE_STEP, Layout
from keyturn_kernels.reference import Reference
from tests.support.kernels import BF16, FP8, FP16, FP32, KERNELS, ON_GPU, Sequences, distance

# From the reference on the same stored rows, and from plain attention on unrounded ones.
TO_REFERENCE = {FP32: 1e-4, FP16: 5e-3, BF16: 3e-2, FP8: 2e-2}
TO_PLAIN = {FP32: 1e-4, FP16: 6e-3, BF16: 4e-2, FP8: 0.35}
MOONLIGHT = {"sizes": (512, 64), "latent": True}
CASES = {
    "64 float32": (Layout((64, 64), FP32), (6, 2), {}),
    "64 fp8, window": (Layout((64, 64), FP8), (9, 3), {"window": 20}),
    "96 bf16, shared": (Layout((96, 96), BF16), (2, 2), {"shared": [32, 0, 21]}),
    "96 fp8": (Layout((96, 96), FP8), (4, 1), {}),
    "128 bf16": (Layout((128, 128), BF16), (8, 2), {}),
    "128 fp16, rotated": (Layout((128, 128), FP16, "rotated"), (4, 1), {}),
    "128 bf16, off": (Layout((128, 128), BF16, "off"), (4, 1), {"shared": [16, 0, 0]}),
    "256 fp16, window": (Layout((256, 256), FP16, block_size=64), (2, 1), {"window": 70}),
    "20 float32, both": (Layout((20, 20), FP32), (2, 1), {"window": 9, "shared": [128, 1, 33]}),
    "latent bf16": (Layout(dtype=BF16, **MOONLIGHT), (16, 1), {}),
    "latent fp8, shared": (Layout(dtype=FP8, **MOONLIGHT), (16, 1), {"shared": [64, 0, 0]}),
    "latent float32": (Layout((32, 16), FP32, latent=True), (20, 1), {"window": 50}),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)
every_case = pytest.mark.parametrize("case", CASES)


def step(sequences, chunks, **changes):
    """Gives the kernels' output, the reference's on the same cache, and plain attention's."""
    call = sequences.step(chunks, **changes)
    reference = call.attend(replace(sequences.attention, kernels=Reference()))
    return call.output, reference, sequences.plain_attention(chunks, call.queries, call.expand)


def check(name, layout, heads, chunks, **options):
    sequences = Sequences(name, layout, heads, [chunk.stop for chunk in chunks], **options)
    sequences.fill([chunk.start for chunk in chunks])
    found, reference, plain = step(sequences, chunks)
    assert distance(found, reference) < TO_REFERENCE[layout.dtype]
    assert distance(found, plain) < TO_PLAIN[layout.dtype]


@every_kernel
@every_case
def test_decode(name, case):
    layout, heads, options = CASES[case]
    check(name, layout, heads, [range(n - 1, n) for n in (133, 1, 37)], **options)


@every_kernel
@every_case
def test_prefill_over_cached_context(name, case):
    layout, heads, options = CASES[case]
    check(name, layout, heads, [range(77, 82), range(3), range(32, 34)], **options)


@every_kernel
@pytest.mark.parametrize("window", [None, 100])
def test_chunks_and_contexts_of_many_tiles(name, window):
    layout = Layout((16, 16), FP32, "off")  # the interpreter is slow to rotate 300 tokens
    check(name, layout, (2, 1), [range(150, 420), range(1, 2), range(9)], window=window)
    check(name, layout, (2, 1), [range(1500, 1501)], window=window)


@pytest.mark.parametrize("shared", [15, 37])
def test_a_long_chunk_leaves_the_context_of_two_keys_behind_or_is_written_under_both(shared):
    layout = Layout((24, 24), FP32)
    check("cpu", layout, (2, 1), [range(18, 60)], window=9, shared=[shared])
    sequences = Sequences("cpu", layout, (2, 1), [61], shared=[shared])
    sequences.step([range(60)])
    found, _, plain = step(sequences, [range(60, 61)])
    assert distance(found, plain) < TO_PLAIN[FP32]


@every_kernel
def test_more_sequences_than_splits(name, monkeypatch):
    monkeypatch.setattr("keyturn_kernels.gpu.tiling.MULTIPROCESSORS", 1)
    check(name, Layout((16, 16), FP32), (1, 1), [range(200, 201)] * 2, shared=[70, 0])


@every_kernel
def test_hundreds_of_sequences_and_many_heads(name):
    count, live = 140, [0, 131, 139]
    sequences = Sequences(name, Layout((16, 16), FP32, "off"), (1, 1), [20] * count)
    sequences.fill([18] * count)
    key_rows = sequences.blocks.new_tensor([0 if i in live else NO_KEY for i in range(count)])
    found, _, plain = step(sequences, [range(18, 20)] * count, key_rows=key_rows)
    assert distance(*(x.view(count, 2, -1)[live] for x in (found, plain))) < 1e-4
    check(name, Layout((16, 16), FP32), (9, 9), [range(20, 21)])


@pytest.mark.parametrize(
    ("name", "seed"),
    [("cpu", seed) for seed in range(60)] + [("gpu", seed) for seed in range(60 if ON_GPU else 4)],
)
def test_random_batches(name, seed):
    draw = random.Random(seed)
    latent, dtype = draw.random() < 0.3, draw.choice([FP32, BF16, FP16, FP8])
    sizes = (64, 16) if latent else (draw.choice([16, 48, 64, 80]),) * 2
    mode = draw.choice(["sealed", "sealed", "rotated", "off"])
    layout = Layout(sizes, dtype, mode, latent, block_size=draw.choice([4, 16, 32]))
    kv_heads, longest = 1 if latent else draw.randint(1, 2), draw.choice([1, 6])
    starts = [draw.choice([0, draw.randrange(300 if name == "cpu" else 90)]) for _ in range(3)]
    chunks = [range(start, start + draw.randint(1, longest)) for start in starts]
    shared = draw.choice([None, [draw.randint(0, chunk.stop) for chunk in chunks]])
    window = draw.choice([None, draw.randint(1, 70)])
    heads = kv_heads * draw.randint(1, 3), kv_heads
    check(name, layout, heads, chunks, window=window, shared=shared, seed=seed)


@every_kernel
@pytest.mark.parametrize(("new", "shared"), [(1, None), (1, [0] * 3), (3, [0] * 3)], ids=str)
def test_padding_and_requests_without_a_key_touch_nothing(name, new, shared):
    chunks = [range(20, 20 + new)] * 3
    sequences = Sequences(name, Layout((16, 16), FP32), (2, 1), [24] * 3, shared=shared)
    sequences.fill([20] * 3)
    before, blocks = sequences.cache.pages.clone(), sequences.blocks.clone()
    slots = sequences.batch(chunks).slots
    sequences.blocks[1:] = 1 << 24  # following these would crash
    slots[-new:] = -1
    found, _, plain = step(
        sequences,
        chunks,
        slots=slots,
        key_rows=blocks.new_tensor([0, NO_KEY, NO_KEY]),
        starts=blocks.new_tensor([0, new, 2 * new, 2 * new]),  # the last as a graph pads it
        lengths=blocks.new_tensor([20 + new, 20 + new, 0]),
    )
    assert distance(found[:new], plain[:new]) < 1e-4 and not found[new:].any()
    changed = (sequences.cache.pages != before).flatten(1).any(1)
    assert changed.nonzero().tolist() == [[blocks[0, 1]]]


@every_kernel
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_a_wrong_key_spoils_only_its_own_sequence(name):
    sequences = Sequences(name, Layout((16, 16), BF16), (2, 1), [40, 40])
    sequences.fill([39, 39])
    key_rows = sequences.blocks.new_tensor([0, 5])
    found, _, plain = step(sequences, [range(39, 40)] * 2, key_rows=key_rows)
    assert distance(found[:1], plain[:1]) < TO_PLAIN[BF16]
    assert not distance(found[1:], plain[1:]) < 1


@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU: run `make test-gpu`")
@pytest.mark.parametrize("case", ["128 bf16", "latent bf16"])
@pytest.mark.parametrize("shared", [None, [0, 0], [128, 0]], ids=str)
def test_a_replayed_graph_follows_its_inputs_and_draws_new_nonces(case, shared):
    layout, heads, _ = CASES[case]
    sequences = Sequences("gpu", layout, heads, [300, 90], shared=shared)
    sequences.fill([200, 20])
    first = [range(200, 201), range(20, 21)]
    batch, parts = sequences.batch(first), sequences.parts(first)
    queries = sequences.random(2, heads[0], layout.key_size)

    def run():
        sequences.attention.write(batch, *parts)
        return sequences.attention.decode(batch, queries)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    for ahead in range(1, 70):
        chunks = [range(c.start + ahead, c.stop + ahead) for c in first]
        later, drawn = sequences.batch(chunks), int(sequences.cache.keys.counter)
        for target, source in zip(
            (batch.lengths, batch.slots, *parts),
            (later.lengths, later.slots, *sequences.parts(chunks)),
            strict=True,
        ):
            target.copy_(source)
        graph.replay()
        plain = sequences.plain_attention(chunks, queries, sequences.as_stored)
        assert distance(found, plain) < TO_PLAIN[BF16]
        assert int(sequences.cache.keys.counter) >= drawn + 2 * heads[1] * NONCE_STEP
