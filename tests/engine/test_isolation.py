"""`keyturn audit isolation` on the real engine: as it is, and with each of three faults."""

import json
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import product

import pytest

from keyturn.client.probing.crowd import Crowd
from keyturn.model_files import link_model
from tests.support.appliance import KEYTURN, Appliance, Home
from tests.support.device import ON_CUDA, TOLERANCE
from tests.support.models import SMOLLM2

pytestmark = pytest.mark.engine

DEVICE_TOKENS = 4096  # more than the cache holds, at over 512 bytes each
FAULTS = {
    "adapters": "log-probabilities strayed",
    "keys": "NaN",
    "partitions": "hit cached tokens that it had not sent",
}
# The command, where the appliance's libraries cannot be imported.
LIGHT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "safetensors", "flask", "vllm"]))
from keyturn.cli import main
main()
"""


def running(folder, model, **settings):
    with closing(Appliance(folder, model, [f"crossings.{fault}" for fault in FAULTS])) as made:
        made.set_table("engine", max_context=320, **settings)
        made.set_table("adapters", max_rank=8)
        yield made.start()


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny_llama):
    yield from running(
        tmp_path_factory.mktemp("isolation"), tiny_llama, cache_mib=1 if ON_CUDA else 2
    )


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    link_model(SMOLLM2, folder, model := folder / "smollm2")
    yield from running(folder, model, dtype="bfloat16", cache_mib=256)


def start(real, *options):
    place = "--url", real.url, "--policy", real.policy
    return subprocess.Popen(
        [sys.executable, "-c", LIGHT, "audit", "isolation", *place, *options],
        env=real.home.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def audit(real, *options, status):
    command = start(real, "--json", *options)
    output, progress = command.communicate()
    assert command.returncode == status and "Traceback" not in progress, output + progress
    assert_nothing_is_left(real)
    print(output)  # the margins, for `pytest -rP`
    return json.loads(output)


@contextmanager
def switched_on(real, fault):
    (cue := real.folder / fault).touch()
    try:
        yield
    finally:
        cue.unlink()


def assert_nothing_is_left(real):
    assert real.operator("tenants")["tenants"] == []
    assert not [path for path in (real.home.path / "adapters").rglob("*") if path.is_file()]


def test_the_suite_passes_even_with_a_small_context(real, tmp_path):
    (plans := tmp_path / "plans.toml").write_text("[small]\ncontext = 144")
    real.operator("plans", plans)
    found = audit(real, "--tokens", "4", "--plan", "small", status=0)
    assert found["passed"] and len(found["checks"]) == 7
    assert 4 < found["checks"]["after a long answer"]["longest_answer"] < 32
    assert all(check["gap"] < TOLERANCE for check in found["checks"].values() if check["gap"])


def assert_it_fails(real, fault, *options):
    with switched_on(real, fault):
        found = audit(real, *options, status=1)
    assert found["verdict"] == "fail" and FAULTS[fault] in str(found["reasons"]), found


@pytest.mark.parametrize(
    "fault", ["adapters", "keys", pytest.param("partitions", marks=pytest.mark.long)]
)
def test_control_the_suite_fails(real, fault):
    assert_it_fails(real, fault, "--tokens", "1")


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_suite_passes_under_the_noise_of_bfloat16(smollm2):
    found = audit(smollm2, status=0)
    assert all(caller["noise"] > 0.01 for caller in found["callers"].values())


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("fault", ["adapters", "keys"])
def test_control_that_noise_hides_no_fault(smollm2, fault):
    assert_it_fails(smollm2, fault, "--tokens", "2")


@pytest.mark.long
def test_text_that_the_tokenizer_drops_altogether_stops_nobody(smollm2, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(smollm2.home.path))
    with Crowd(smollm2.url, smollm2.policy) as crowd:
        sender, neighbour = crowd.join(2)
        for prompt, stream in product(["\x04", ["tide", "\x04"]], [False, True]):
            reply = smollm2.post(sender.token, prompt=prompt, stream=stream)
            assert reply.status_code == 400 and "prompt" in reply.json()["error"]["message"]
        assert smollm2.outcome(neighbour.token) == "ok"


@pytest.mark.long
def test_an_interrupted_suite_leaves_nothing(real):
    with start(real) as command:
        next(line for line in command.stderr if line.startswith("Tenant 4 "))
        assert len(real.operator("tenants")["tenants"]) >= 3
        command.send_signal(signal.SIGTERM)
        output, progress = command.communicate()
    assert command.returncode and not output and "Traceback" not in progress
    assert_nothing_is_left(real)


@pytest.fixture
def guests(real, monkeypatch):
    monkeypatch.setenv("KEYTURN_HOME", str(real.home.path))
    with Crowd(real.url, real.policy) as crowd:
        yield crowd.join(3)


def send_private_prompt(real, guest, **fields):
    reply = real.post(guest.token, prompt="heron " * 50, max_tokens=1, temperature=0, **fields)
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"], reply.json()["choices"]


def flood_the_device(real, guest):
    prompts = [[token] * 300 for token in range(DEVICE_TOKENS // 300 + 1)]
    assert real.post(guest.token, prompt=prompts, max_tokens=1).status_code == 200


def test_a_prompt_in_a_lower_tier_hits_for_its_owner_alone(real, guests):
    def send(guest):
        cached, (choice,) = send_private_prompt(real, guest, logprobs=0)
        return cached, *choice["logprobs"]["token_logprobs"]

    owner, other, flooder = guests
    cached, logprob = send(owner)
    flood_the_device(real, flooder)
    assert cached == 0 and send(other) == pytest.approx((0, logprob), abs=TOLERANCE)
    assert send(owner) == pytest.approx((288, logprob), abs=TOLERANCE)


def test_control_without_its_salt_it_hits_for_another_tenant(real, guests):
    owner, other, flooder = guests
    with switched_on(real, "partitions"):
        send_private_prompt(real, owner)
        flood_the_device(real, flooder)
        assert send_private_prompt(real, other)[0] == 288


@pytest.mark.long
def test_without_a_url_it_audits_an_appliance_of_its_own(tmp_path, tiny_llama):
    (temporary := tmp_path / "tmp").mkdir()
    environment = Home(tmp_path / "home").environment(TMPDIR=str(temporary))
    del environment["KEYTURN_ALLOW_SIMULATED"]
    command = [*KEYTURN, "audit", "isolation", "--model", tiny_llama, "--tokens", "4"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "\nPassed: " in done.stdout, done
    assert list(tmp_path.rglob("*")) == [temporary]
