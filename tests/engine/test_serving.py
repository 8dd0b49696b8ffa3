"""The whole appliance over the real vLLM, with a tiny model."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx2
import openai
import pytest
import torch

from keyturn.errors import ApiError
from keyturn.runtime import Runtime, call
from tests.support.appliance import Appliance, eventually
from tests.support.device import ON_CUDA, TOLERANCE

pytestmark = pytest.mark.engine

MARKER = "heron-4471"
CHAT = "/v1/chat/completions"
PATCHES = ["careless_libraries", "slow_steps"] if ON_CUDA else ["careless_libraries"]


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny_llama):
    """One request runs at a time, so that one that is not stopped holds up the next."""
    folder = tmp_path_factory.mktemp("real")
    patches, settings = PATCHES, "max_sequences = 1\n"
    with closing(Appliance(folder, tiny_llama, patches, settings)) as appliance:
        appliance.token = appliance.start().onboard("acme")
        yield appliance


def cached(appliance, token, prompt):
    usage = appliance.post(token, prompt=prompt, max_tokens=1).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def hits(appliance):
    """Cached tokens of one prompt from the tenant's users ann and bob, from ann again, and from
    the tenant itself."""
    ann, bob = (appliance.tenants.token("acme", "--user", user) for user in ("ann", "bob"))
    tokens = ann, bob, ann, appliance.tenants.token("acme")
    return [cached(appliance, token, "x" * 40) for token in tokens]


def test_users_and_tenants_get_no_hits_from_each_other(real):
    assert hits(real) == [0, 0, 32, 0]
    assert cached(real, real.onboard("globex"), "x" * 40) == 0
    real.tenants.run("tenant", "release", "acme")
    assert cached(real, real.token, "x" * 40) == 32


def test_log_probabilities_through_the_whole_appliance(real):
    from transformers import AutoModelForCausalLM

    prompt = list(b"What is a lighthouse for?")
    answer = real.post(real.token, prompt=prompt, echo=True, logprobs=0, max_tokens=0).json()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(real.model)(torch.tensor([prompt])).logits
    expected = logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
    assert answer["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(
        expected, abs=TOLERANCE
    )


@pytest.mark.parametrize("include_usage", [True, False])
def test_streams_equal_whole_answers(real, include_usage):
    create = real.openai(real.token).chat.completions.create
    parts = [{"type": "text", "text": "Name two rivers"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    ask = {"model": "tiny", "messages": messages, "max_completion_tokens": 6, "seed": 3}
    ask["logit_bias"] = {str(letter): 50 for letter in range(97, 123)}
    whole = create(**ask)
    chunks = list(create(**ask, stream=True, stream_options={"include_usage": include_usage}))
    if include_usage:
        assert (last := chunks.pop()).choices == []
        assert last.usage.total_tokens == whole.usage.total_tokens
        assert last.usage.prompt_tokens_details.cached_tokens > 0
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content and len(text) == 6
    assert whole.usage.prompt_tokens_details.cached_tokens is not None


EDGES = [
    ({"seed": 2**63 - 1, "n": 2}, 200),
    ({"seed": -(2**63), "n": 2}, 200),
    ({"temperature": 5e-324}, 200),
    ({"temperature": 2, "top_p": 5e-324}, 200),
    ({"presence_penalty": -2, "frequency_penalty": 2}, 200),
    ({"logit_bias": dict.fromkeys(map(str, range(256)), -100)}, 200),
    ({"logit_bias": {"1": 1, "01": 2}}, 200),
    ({"logit_bias": {"256": 1}}, 400),
    ({"stop": ["\0", "é" * 1000]}, 200),
    ({"max_tokens": 0}, 400),
    ({"max_tokens": 1 << 24}, 400),
    ({"prompt": ["a", [255]], "n": 2}, 400),
    ({"prompt": [256]}, 400),
    ({"prompt": [1 << 24]}, 400),
    ({"prompt": "\0 \U0001f99c", "echo": True, "logprobs": 20}, 200),
    ({"prompt": "a", "echo": True, "logprobs": 0, "max_tokens": 0}, 200),
    ({"prompt": "a" * 4096}, 400),
    ({"prompt": "a" * 4096, "echo": True, "max_tokens": 0}, 400),
    ({"prompt": "a" * 4_000_000}, 400),
    ({"messages": [{"role": "user", "content": []}], "logprobs": True, "top_logprobs": 20}, 200),
    ({"messages": [{"role": "user", "content": "a" * 4078}], "max_tokens": None}, 400),
]


@pytest.mark.parametrize("stream", [False, True])
def test_no_request_stops_the_engine(real, stream):
    for fields, status in EDGES:
        own = {"messages": [CHAT], "prompt": ["/v1/completions"]}
        routes = next((own[name] for name in own if name in fields), [CHAT, "/v1/completions"])
        for route in routes:
            response = real.post(real.token, route, **{"max_tokens": 2, "stream": stream} | fields)
            found = response.status_code, '{"error"' in response.text
            assert found == (status, status != 200), (route, str(fields)[:80], response.text[:300])
    assert real.outcome(real.token) == "ok" and len(real.pids("engine")) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_engine(real, stream):
    def request(seconds, **fields):
        built = real.request(real.token, **fields)
        built.extensions["timeout"]["read"] = seconds
        return built

    with ThreadPoolExecutor() as pool:
        endless = request(4, max_tokens=4000, stream=stream)  # minutes of work
        leaving = pool.submit(real.http.send, endless, stream=True)
        time.sleep(1)
        with pytest.raises(httpx2.ReadTimeout):  # control: while it runs, the next one waits
            real.http.send(request(2, max_tokens=1))
        if not leaving.exception():
            leaving.result().close()
    assert real.http.send(request(10, max_tokens=1)).status_code == 200


def test_rotate_and_erase_under_load(real):
    """The tenant's work would take minutes, so no answer after it comes unless vLLM aborts it."""
    token, prompt, pool = real.onboard("turner"), "y" * 40, ThreadPoolExecutor()
    endless = {"max_tokens": 4000, "n": 2, "prompt": ["a", "b"]}

    def send(token, *route, stream=False, **fields):
        request = real.request(token, *route, stream=stream, **fields)
        request.extensions["timeout"]["read"] = 30
        return real.http.send(request, stream=stream)

    def neighbours_answer():
        return send(real.token, max_tokens=60, temperature=0, logprobs=0).json()["choices"]

    alone = neighbours_answer()
    assert [cached(real, token, prompt) for _ in range(2)] == [0, 32]

    # The tenant's stream runs. Its other request and the neighbour's wait in the queue.
    running = send(token, stream=True, **endless)
    waiting, neighbour = pool.submit(cached, real, token, prompt), pool.submit(neighbours_answer)
    real.tenants.run("tenant", "rotate", "turner")
    assert b'"code": "key_not_released"' in running.read().splitlines()[-2]
    assert waiting.result() == 0 and neighbour.result() == alone
    assert cached(real, token, prompt) == 32

    # Now the neighbour's request runs, and the tenant's wait.
    neighbour = pool.submit(neighbours_answer)
    time.sleep(0.2)
    waiting = [pool.submit(send, token, **endless), pool.submit(send, token, CHAT, n=2)]
    real.tenants.run("tenant", "erase", "turner")
    assert all("has erased its key" in request.result().text for request in waiting)
    assert neighbour.result() == alone and send(real.token, max_tokens=1).status_code == 200
    real.tenants.run("tenant", "release", "turner")
    assert cached(real, token, prompt) == 0


def test_vllms_own_routes_are_gone(real):
    (folder,) = real.temporary.iterdir()
    body = b'{"model": "tiny", "prompt": "a"}'
    assert call(Runtime(folder).engine, "/release-key")
    for route in ("/invocations", "/tokenize", "/v1/responses", "/v1/completions"):
        with pytest.raises(ApiError):
            call(Runtime(folder).engine, route, body)


def marked_stream(appliance, token):
    client = appliance.openai(token)
    return client.completions.create(model="tiny", prompt=MARKER, max_tokens=4000, stream=True)


def engine_core(appliance):
    front = appliance.pids("engine")[-1]
    children = Path(f"/proc/{front}/task/{front}/children").read_text().split()
    return next(int(pid) for pid in children if "Core" in Path(f"/proc/{pid}/cmdline").read_text())


@pytest.mark.parametrize(
    "fault", ["raises", pytest.param("killed", marks=pytest.mark.long), "core killed"]
)
def test_a_failing_engine_logs_no_prompt_and_comes_back(real, fault):
    revoked = real.tenants.token("acme")
    real.tenants.run("tenant", "revoke", "acme", revoked)
    for refused in ({"prompt": MARKER * 1000}, {"prompt": MARKER, MARKER: MARKER}):
        assert real.post(real.token, **refused).status_code == 400
    engines, stream = real.pids("engine"), marked_stream(real, real.token)
    if fault == "raises":
        (real.folder / "raise").touch()
    else:
        os.kill(engines[-1] if fault == "killed" else engine_core(real), signal.SIGKILL)
    with pytest.raises(openai.APIError, match="The engine is starting or has failed"):
        list(stream)
    assert real.outcome(real.token) == "engine_unavailable"

    eventually(lambda: real.pids("engine") != engines)
    real.wait_until_healthy()
    assert real.outcome(real.token) == "key_not_released"
    real.tenants.run("tenant", "release", "acme")
    assert cached(real, real.token, "x" * 40) == 0
    assert real.outcome(revoked) == "invalid_api_key"

    as_token_ids = str(list(MARKER.encode()))[1:-1]
    for secret in (MARKER, as_token_ids, real.token):
        assert not real.files_holding(secret.encode())
    if fault == "raises":  # the operator still learns what failed, and where
        assert re.search(r"RuntimeError\n(    .*\n)*    .* in failing_step", real.log)


def test_control_with_the_defences_off(make_appliance, tiny_llama):
    patches = *PATCHES, "open_logs", "no_user_partitions", "lasting_cache_salt"
    careless = make_appliance(*patches, model=tiny_llama).start()
    token = careless.onboard("acme")
    assert hits(careless) == [0, 32, 32, 32]
    careless.tenants.run("tenant", "rotate", "acme")
    assert cached(careless, token, "x" * 40) == 32
    stream = marked_stream(careless, token)
    (careless.folder / "raise").touch()
    with pytest.raises(openai.APIError):
        list(stream)
    eventually(lambda: re.search(f"cannot attend to .*{MARKER}", careless.log))
    assert careless.files_holding(MARKER.encode())


@pytest.mark.long
def test_a_spawned_core_serves_and_logs_no_prompt_either(make_appliance, tiny_llama):
    spawned = make_appliance(*PATCHES, "spawned_core", model=tiny_llama).start()
    stream = marked_stream(spawned, spawned.onboard("acme"))
    next(stream)
    (spawned.folder / "raise").touch()
    with pytest.raises(openai.APIError):
        list(stream)
    eventually(lambda: "in failing_step" in spawned.log)
    assert not spawned.files_holding(MARKER.encode())
