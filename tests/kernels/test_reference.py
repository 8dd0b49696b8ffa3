import pytest
import torch

from keyturn_kernels import reference
from keyturn_kernels.rotation import derive_signs, rotate, unrotate

BLOCK = 4


def matrix(key, size, layer=0, part=0):
    signs = derive_signs(key * 32, 2, size)[layer, part]
    return rotate(torch.eye(size)[:, None], signs.expand(size, -1, -1))[:, 0]


@pytest.mark.parametrize("size", [16, 64, 80, 96, 128, 256])
def test_rotation_is_orthogonal_and_undone(size):
    assert torch.allclose(matrix(b"a", size) @ matrix(b"a", size).T, torch.eye(size), atol=1e-5)
    rows, signs = torch.randn(5, 3, size), derive_signs(b"a" * 32, 5, size)[:, 0]
    assert torch.allclose(unrotate(rotate(rows, signs), signs), rows, atol=1e-5)


def test_rotation_differs_by_key_layer_and_part():
    others = matrix(b"b", 64), matrix(b"a", 64, layer=1), matrix(b"a", 64, part=1), torch.eye(64)
    for other in others:
        assert (matrix(b"a", 64) * other).sum().abs() / 64 < 0.1


def test_short_key_is_refused():
    with pytest.raises(ValueError, match="32 bytes"):
        derive_signs(b"short", 1, 64)


def plain_attention(queries, keys, values, window):
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(2, 1)) * 0.3
    age = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
    scores[:, (age < 0) | (age >= (window or len(keys)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.repeat_interleave(2, 1))


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("seed", range(5))
def test_mixed_batch_equals_plain_attention_among_stale_rows(seed, window):
    torch.manual_seed(seed)
    cache = torch.full((24, 2, BLOCK, 48), torch.nan)
    sequences, queries, signs, expected = [], [], [], []
    for tenant, blocks in enumerate(torch.randperm(24).view(3, 8)):
        length = int(torch.randint(1, 33, ()))
        new = 1 if tenant == 0 else int(torch.randint(1, length + 1, ()))
        keys, values = torch.randn(2, length, 2, 24)
        own = derive_signs(bytes([tenant]) * 32, 1, 24).expand(length, -1, -1, -1)
        slots = (blocks[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:length]
        reference.write(cache, keys, values, slots, own)
        start = sum(map(len, queries))
        sequences.append(reference.Sequence(slice(start, start + new), length, blocks))
        queries.append(torch.randn(new, 4, 24))
        signs.append(own[:new])
        expected.append(plain_attention(queries[-1], keys, values, window))

    output = reference.attend(cache, torch.cat(queries), sequences, torch.cat(signs), 0.3, window)
    assert torch.allclose(output, torch.cat(expected), atol=1e-4)


def test_padding_is_not_written():
    cache, rows = torch.zeros(2, 1, BLOCK, 32), torch.ones(2, 1, 16)
    reference.write(cache, rows, rows, torch.tensor([-1, 5]), derive_signs(bytes(32), 2, 16))
    assert cache.abs().sum(-1).flatten().nonzero().tolist() == [[5]]
