import re
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention


def test_the_manuals_example_gives_plain_attention():
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    q, k, v = (names[name].transpose(0, 1) for name in "qkv")
    expected = scaled_dot_product_attention(q[:, 20:], k, v, enable_gqa=True).transpose(0, 1)
    assert torch.allclose(names["output"], expected, atol=1e-5)
