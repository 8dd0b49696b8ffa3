import resource
import subprocess
from contextlib import ExitStack

import pytest

from tests.stress.stage import staged
from tests.stress.truths import Recital, Transformers

# The device holds a few conversations and RAM none, so most hits come from parked files.
SMALL_CACHE = {"cache_mib": 2, "max_context": 512}
ON_DISK = {"ram_mib": 0, "disk_mib": 12, "tenant_mib": 3}


@pytest.fixture
def make_stage(request, make_appliance, monkeypatch):
    """Over the reciting stub, or the real vLLM. The state and parked files may go on a `disk`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:

        def make(*patches, real=False, disk=None):
            if real:
                model = request.getfixturevalue("tiny_llama")
                appliance, truth = make_appliance(*patches, model=model), Transformers(model)
                appliance.set_table("engine", **SMALL_CACHE)
                appliance.set_table("parking", **ON_DISK)
            else:
                appliance, truth = make_appliance("reciting.install", *patches), Recital()
            for name in ("state", "parked", "adapters") if disk else ():
                (disk / name).mkdir()
                (appliance.home.path / name).symlink_to(disk / name)
            return stack.enter_context(staged(appliance, truth, monkeypatch))

        yield make


@pytest.fixture
def stage(make_stage):
    return make_stage()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
