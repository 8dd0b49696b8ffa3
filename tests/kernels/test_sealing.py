"""What each set of kernels stores: standard ChaCha, under a keystream that never repeats."""

import random
import struct
from dataclasses import replace

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from keyturn_kernels import chacha, keys
from keyturn_kernels.interface import Batch, Shared
from keyturn_kernels.layout import NONCE_STEP, Layout
from keyturn_kernels.reference import Reference, rows_and_nonces
from tests.support.kernels import BF16, FP8, FP16, FP32, KERNELS, kernels_named, make_cache

every_kernel = pytest.mark.parametrize("name", KERNELS)
RFC_KEY = bytes(range(32))


def raw(tensor):
    return tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def write(name, cache, rows, start=0, key_row=0, shared=None):
    """One sequence in consecutive blocks. Gives its stored rows and nonces."""
    blocks = torch.arange(len(cache.pages), dtype=torch.int32, device=cache.pages.device)[None]
    shared = shared and Shared(*(blocks.new_tensor([x]) for x in shared))
    end = start + len(rows)
    batch = Batch.of([range(start, end)], blocks, [key_row], cache.layout.block_size, shared)
    parts = rows.to(blocks.device).tensor_split(cache.layout.sizes[:1], -1)
    kernels_named(name)[0].write(cache, batch, *parts)
    return [x.flatten(0, 1)[start:end].cpu().clone() for x in rows_and_nonces(cache)]


def keystream(name, cache, rows, **place):
    """What sealing adds: the same write with rotation alone is the plaintext."""
    layout = replace(cache.layout, mode="rotated")
    twin = replace(cache, layout=layout, pages=cache.pages[..., : layout.page_bytes].clone())
    sealed, nonces = write(name, cache, rows, **place)
    return sealed ^ write(name, twin, rows, **place)[0], nonces


def test_the_block_function_of_rfc_8439():
    """Section 2.3.2, whose counter is 1 and whose nonce is 000000090000004a00000000."""
    key = torch.tensor(struct.unpack("<8i", RFC_KEY), dtype=torch.int32)
    stream = raw(chacha.keystream(key, 0x4A000000, torch.tensor(0x09000000 << 32), 2, 20))
    assert stream[64:].hex() == (
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )


@every_kernel
@pytest.mark.parametrize("rounds", [20, 12])
@pytest.mark.parametrize(("sizes", "dtype"), [((96, 96), FP8), ((512, 64), BF16)])
def test_at_20_rounds_the_keystream_is_cryptographys(name, sizes, dtype, rounds):
    layout = Layout(sizes, dtype, rounds=rounds)
    cache = make_cache(layout, 3, 1, kernels_named(name)[1])
    cache.keys.counter += (1 << 32) - 2 * NONCE_STEP  # the nonces cross into the high word
    streams, nonces = keystream(name, cache, torch.randn(2, 3, layout.width))
    first, second = (size * dtype.itemsize for size in sizes)
    for stream, nonce in zip(streams.flatten(0, 1), nonces.flatten().tolist(), strict=True):
        cipher = algorithms.ChaCha20(raw(cache.keys.words[0]), struct.pack("<QQ", nonce, 1))
        whole = Cipher(cipher, None).encryptor().update(bytes(2048))
        expected = whole[:first] + whole[layout.second_counter * 64 :][:second]
        assert (raw(stream) == expected) == (rounds == 20)
    assert nonces.min() < 1 << 32 <= nonces.max()


def repeats(name, seed, after_write=lambda cache: None):
    """Rewrites slots in place, reloads keys and restarts, and counts reused pieces of keystream."""
    draw, device = random.Random(seed), kernels_named(name)[1]
    layout = Layout(*draw.choice([((32, 32), BF16), ((96, 96), FP8), ((48, 16), FP32)]))
    cache, pieces, heads = None, [], 9 if seed % 2 else 3
    for step in range(8 if name == "gpu" else 24):
        if step % 4 == 0 and (step < 8 or draw.random() < 0.5):
            cache = make_cache(layout, heads, 2, device)  # a new process, given the same keys
        if draw.random() < 0.3:
            cache.keys.wipe(1)
            cache.keys.assign(1, bytes(32))  # two rows now hold one key
        place = {
            "start": draw.choice([0, 0, 15]),
            "key_row": draw.randrange(2) * (step % 4 > 1),
            "shared": draw.choice([None, (0, 16)]),
        }
        layer = replace(cache, layer=draw.randrange(2) * (step % 4 > 1))
        rows = torch.randn(draw.randint(1, 2), heads, layout.width)
        pieces += keystream(name, layer, rows, **place)[0].view(-1, 16).unbind()
        after_write(cache)
    return len(pieces) - len(set(map(raw, pieces)))


@pytest.mark.parametrize(
    ("name", "seed"), [(name, s) for name in KERNELS for s in range(2 if name == "gpu" else 12)]
)
def test_no_key_and_nonce_cover_two_plaintexts(name, seed):
    assert repeats(name, seed) == 0


@pytest.mark.parametrize("fault", ["a frozen counter", "unsalted keys"])
def test_control_each_defence_against_reuse_is_needed(monkeypatch, fault):
    if fault == "unsalted keys":
        monkeypatch.setattr(keys.secrets, "token_bytes", bytes)
        assert repeats("cpu", 0) > 0
    else:
        assert repeats("cpu", 0, lambda cache: cache.keys.counter.zero_()) > 0


@every_kernel
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, FP8])
def test_values_are_rounded_as_torch_does_and_never_overflow(name, dtype):
    layout = Layout((256, 256), dtype, "off")
    every_fp8 = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num()
    ties = (every_fp8 + every_fp8.roll(1)) / 2
    wide = torch.randn(2, 512, generator=torch.manual_seed(0)) * torch.logspace(-9, 9, 512)
    rows = torch.cat([torch.cat([every_fp8, ties])[None], wide])[:, None]
    stored, _ = write(name, make_cache(layout, 1, 1, kernels_named(name)[1]), rows)
    expected = rows.clamp(-layout.largest, layout.largest).to(dtype)
    assert torch.equal(stored.view(dtype).float(), expected.float())


@every_kernel
@pytest.mark.parametrize("mode", ["sealed", "rotated"])
def test_a_write_under_a_wiped_row_stores_nothing_secret(name, mode):
    cache = make_cache(Layout((16, 16), FP32, mode), 1, 1, kernels_named(name)[1])
    rows, blocks = torch.randn(2, 1, 32), cache.keys.words.new_zeros(1)
    for is_wiped in (False, True):
        if is_wiped:
            cache.keys.wipe(0)
            assert not cache.keys.words[0].any() and not cache.keys.signs[:, 0].any()
        write(name, cache, rows)
        if mode == "sealed":  # wiped, the cipher key is zero and anyone can open the rows
            cache.keys.signs[:, 0] = 1
        opened = Reference().read(cache, blocks, 0, torch.arange(2, device=blocks.device))
        stored = opened if mode == "sealed" else rows_and_nonces(cache)[0][0, :2].view(FP32)
        assert bool(stored.any()) != is_wiped


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rounds": 8}, "12 or more"),
        ({"mode": "Sealed"}, "mode"),
        ({"dtype": torch.int8}, "type"),
        ({"sizes": (30, 30)}, "multiples of 4"),
        ({"sizes": (4096, 4096)}, "next row's keystream"),
    ],
)
def test_unsafe_layouts_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(Layout((64, 64), BF16), **change)


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_nonces_cost_moonlight_under_its_allowance(dtype):
    sealed, off = (Layout((512, 64), dtype, mode, latent=True) for mode in ("sealed", "off"))
    assert 0 < 1 - off.page_bytes / sealed.page_bytes < 0.017
