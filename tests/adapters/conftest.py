from contextlib import ExitStack, closing

import pytest

from tests.support.libraries import Engine, Owner


@pytest.fixture
def boot(tmp_path):
    """Engines that share one disk."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Engine(tmp_path / "disk", **options)))


@pytest.fixture
def owner(boot):
    return Owner(boot())
