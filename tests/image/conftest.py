import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from image.builder.places import BUILD
from tests.support.command import run_here
from tests.support.machine import Machine, build_image


@pytest.fixture(scope="session")
def builds():
    """A folder beside the cache, so that builds can link to its Python volume."""
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD, prefix="test-") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def built(builds):
    return build_image(builds / "first")


@pytest.fixture
def make_machine(tmp_path, tiny_llama):
    with ExitStack() as stack:
        yield lambda build: stack.enter_context(closing(Machine(tmp_path, tiny_llama, build)))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return partial(run_here, monkeypatch, capsys)
