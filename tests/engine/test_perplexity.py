import pytest

from tests.support.engines import engine_environment, perplexity

pytestmark = pytest.mark.engine


@pytest.mark.long
def test_sealing_costs_smollm2_under_a_hundredth_of_its_perplexity():
    with engine_environment() as smollm2:
        found = {
            (mode, dtype): perplexity(smollm2, mode, dtype, texts=4, tokens=384, chunk=8)
            for mode in ("off", "sealed")
            for dtype in ("auto", "fp8")
        }
    assert len(set(found.values())) == 4, "the text was not read through the cache"
    for dtype in ("auto", "fp8"):
        assert found["sealed", dtype] < 1.01 * found["off", dtype] < 40, found
