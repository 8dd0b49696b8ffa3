import pytest
import torch

from keyturn.engine.cpu import products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("biased", [False, True])
def test_widened_products_are_right_to_one_rounding(monkeypatch, dtype, rows, biased):
    monkeypatch.setitem(products._IS_NATIVE, dtype, False)
    torch.manual_seed(0)
    shapes = [(rows, 64), (products.SLICE_ROWS + 9, 64), (products.SLICE_ROWS + 9,)]
    operands = [torch.randn(shape).to(dtype) for shape in shapes[: 2 + biased]]
    expected = torch.nn.functional.linear(*(x.double() for x in operands))
    found = products.linear(*operands)
    assert found.dtype == dtype
    assert (found - expected).norm() < torch.finfo(dtype).eps * expected.norm()
