import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.appliance import Appliance
from tests.support.device import DEVICE, ON_CUDA
from tests.support.impostor import Impostor
from tests.support.models import placeholder_model, tiny_model

os.environ.update(
    KEYTURN_ALLOW_SIMULATED="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    TRITON_INTERPRET="0" if ON_CUDA else "1",  # `make test-gpu` leaves this file out
    no_proxy="127.0.0.1",
    # vLLM settles on a platform once, in whichever test imports it first.
    KEYTURN_ENGINE_DEVICE=DEVICE,
    VLLM_NO_USAGE_STATS="1",
    **({} if ON_CUDA else {"CUDA_VISIBLE_DEVICES": ""}),
)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def vectors():
    folder = Path(__file__).parents[2] / "shared" / "vectors"
    if not folder.is_dir():
        pytest.skip("the public test vectors are not in ../shared/vectors")
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def make_appliance(tmp_path):
    """Appliances of this test's own, not yet started. With no model, the engine is the stub."""
    with ExitStack() as stack:

        def make(*patches, model=None):
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            if model is None:
                model, patches = placeholder_model(folder / "m"), ("stub_engine", *patches)
            return stack.enter_context(closing(Appliance(folder, model, patches)))

        yield make


@pytest.fixture(scope="session")
def appliance(tmp_path_factory):
    """A running appliance over the stub engine, for tests that leave it as they found it."""
    folder = tmp_path_factory.mktemp("shared")
    with closing(Appliance(folder, placeholder_model(folder / "m"), ["stub_engine"])) as made:
        yield made.start()


@pytest.fixture(scope="session")
def served(tmp_path_factory, tiny_llama):
    """The same over the real vLLM, with the tiny model. Each test onboards tenants of its own."""
    with closing(Appliance(tmp_path_factory.mktemp("served"), tiny_llama)) as made:
        yield made.start()


@pytest.fixture(scope="session")
def token(appliance):
    return appliance.onboard("regular")


@pytest.fixture
def impostor():
    with closing(Impostor()) as server:
        yield server
