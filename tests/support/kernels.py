"""Sequences on each set of kernels, beside attention over plain rows."""

import os
from dataclasses import replace
from types import SimpleNamespace

import torch

from keyturn_kernels.attention import Attention
from keyturn_kernels.interface import Batch, Cache, Shared
from keyturn_kernels.keys import KeyTable
from keyturn_kernels.reference import Reference

FP32, BF16, FP16, FP8 = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn
ON_GPU = os.environ.get("TRITON_INTERPRET") != "1" and torch.cuda.is_available()
KERNELS = ["reference", "cpu", "gpu"]
SHARED_KEY = 7


def kernels_named(name):
    """With the device on which they run here."""
    if name == "cpu":
        from keyturn_kernels.cpu import Cpu

        return Cpu(), "cpu"
    if name == "gpu":
        from keyturn_kernels.gpu import Gpu
        from tests.support import interpreter

        interpreter.mend()
        return Gpu(), "cuda" if ON_GPU else "cpu"
    return Reference(), "cpu"


def make_cache(layout, kv_heads, blocks, device, layer=1):
    """Each row has a key, and the pages hold NaN in every type."""
    keys = KeyTable(2, 8, layout.width, device)
    for row in range(8):
        keys.assign(row, bytes([row]) * 32)
    pages = torch.full((blocks, kv_heads, layout.page_bytes), 255, dtype=torch.uint8, device=device)
    return Cache(pages, layout, keys, layer)


class Sequences:
    """Each has random rows, scattered blocks and a key of its own."""

    def __init__(self, name, layout, heads, lengths, window=None, shared=None, seed=0):
        torch.manual_seed(seed)
        kernels, self.device = kernels_named(name)
        self.layout, self.window, self.shared = layout, window, shared
        self.heads, kv_heads = heads
        each = -(-max(lengths) // layout.block_size)
        self.cache = make_cache(layout, kv_heads, each * len(lengths), self.device)
        self.blocks = torch.randperm(len(self.cache.pages)).view(-1, each).int().to(self.device)
        self.dtype = BF16 if layout.dtype == FP8 else layout.dtype
        self.rows = [self.random(length, kv_heads, layout.width) for length in lengths]
        self.attention = Attention(kernels, self.cache, 2 * layout.key_size**-0.5, window)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def batch(self, chunks, **changes):
        shared = self.shared and Shared(
            *map(self.blocks.new_tensor, ([SHARED_KEY] * len(chunks), self.shared))
        )
        key_rows = [i % SHARED_KEY for i in range(len(chunks))]
        made = Batch.of(chunks, self.blocks, key_rows, self.layout.block_size, shared)
        return replace(made, **changes)

    def parts(self, chunks):
        rows = torch.cat([r[c.start : c.stop] for r, c in zip(self.rows, chunks, strict=True)])
        return rows.tensor_split(self.layout.sizes[:1], -1)

    def fill(self, lengths):
        """By the reference, so that every set of kernels must read the one format."""
        chunks = [range(length) for length in lengths]
        Reference().write(self.cache, self.batch(chunks), *self.parts(chunks))

    def step(self, chunks, **changes):
        """Write the chunks' rows, and attend with random queries."""
        layout, batch, parts = self.layout, self.batch(chunks, **changes), self.parts(chunks)
        self.attention.write(batch, *parts)
        size, expand = layout.key_size, self.as_stored
        if batch.decoding:
            method, others = Attention.decode, ()
        elif not layout.latent:
            method, others = Attention.prefill, parts
        else:
            latent, positional = layout.sizes
            ups = self.random(2, self.heads, latent, latent // 4) * latent**-0.5
            method, others, size = (
                Attention.prefill_latent,
                (*parts, *ups),
                latent // 4 + positional,
            )

            def expand(rows):
                keys, values = torch.einsum("tl,uhld->uthd", rows[:, 0, :latent], ups.to(rows))
                return torch.cat([keys, rows[..., latent:].expand(-1, self.heads, -1)], -1), values

        def attend(attention):
            return method(attention, batch, queries, *others)

        queries = self.random(len(batch.slots), self.heads, size)
        output = attend(self.attention)
        return SimpleNamespace(output=output, attend=attend, queries=queries, expand=expand)

    def plain_attention(self, chunks, queries, keys_and_values):
        outputs = []
        for rows, chunk, own in zip(
            self.rows, chunks, queries.split(list(map(len, chunks))), strict=True
        ):
            keys, values = (
                x.repeat_interleave(self.heads // x.shape[1], 1)
                for x in keys_and_values(rows[: chunk.stop].double().cpu())
            )
            scores = torch.einsum("qhd,khd->hqk", own.double().cpu(), keys) * self.attention.scale
            age = torch.tensor(chunk)[:, None] - torch.arange(chunk.stop)
            scores[:, (age < 0) | (age >= (self.window or chunk.stop))] = -torch.inf
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        return torch.cat(outputs)

    def as_stored(self, rows):
        layout = self.layout
        return rows[..., : layout.key_size], rows.narrow(-1, layout.value_start, layout.value_size)


def distance(found, expected):
    """The worst head's error, against the typical output. NaN stays NaN."""
    found, expected = found.double().cpu(), expected.double().cpu()
    return ((found - expected).norm(dim=-1).max() / expected.norm(dim=-1).mean()).item()
