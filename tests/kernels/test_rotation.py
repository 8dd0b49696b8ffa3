import pytest
import torch

from keyturn_kernels.keys import KeyTable
from keyturn_kernels.rotation import rotate, unrotate


def signs(key, size, layer=0, part=0):
    table = KeyTable(2, 1, 2 * size, "cpu")
    table.assign(0, key * 32)
    return table.signs[layer, 0].chunk(2, -1)[part]


def matrix(key, size, **place):
    return rotate(torch.eye(size), signs(key, size, **place))


@pytest.mark.parametrize("size", [16, 64, 80, 96, 128, 256, 512])
def test_rotation_is_orthogonal_and_undone(size):
    assert torch.allclose(matrix(b"a", size) @ matrix(b"a", size).T, torch.eye(size), atol=1e-5)
    rows, own = torch.randn(5, 3, size), signs(b"a", size)
    assert torch.allclose(unrotate(rotate(rows, own), own), rows, atol=1e-5)


def test_rotation_differs_by_key_layer_and_part():
    others = matrix(b"b", 64), matrix(b"a", 64, layer=1), matrix(b"a", 64, part=1), torch.eye(64)
    for other in others:
        assert (matrix(b"a", 64) * other).sum().abs() / 64 < 0.1


def test_short_key_is_refused():
    with pytest.raises(ValueError, match="32 bytes"):
        KeyTable(1, 1, 64, "cpu").assign(0, b"short")
