"""Each limit of docs/reference.md and docs/api.md that a request or a file can pass is refused
quickly, under load and with little memory to spare."""

import json
import resource
import subprocess

import pytest

from tests.support import nuisances
from tests.support.appliance import KEYTURN
from tests.support.contract import in_contract

pytestmark = pytest.mark.stress

MIB = 1 << 20
SPARE = 128 * MIB
CPU_SECONDS = 1  # of the part that refuses, since the machine may be busy
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "hi"}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def chat(**fields):
    return CHAT, json.dumps({"model": "m", "messages": [HELLO]} | fields).encode()


def text(**fields):
    return TEXT, json.dumps({"model": "m", "prompt": "hi"} | fields).encode()


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def too_large():
    yield "a body's size", *text(prompt="x" * 8 * MIB)
    yield "its values", *text(prompt=[1] * 300_001)
    yield "8 MiB of values", *text(prompt=[1] * 2_700_000)
    yield "its arrays", *text(prompt=[[]] * 25_001)
    yield "8 MiB of brackets", TEXT, b"[" * 8 * MIB
    yield "8 MiB of quotes", TEXT, b'"' * 8 * MIB
    yield "a challenge", "/v1/evidence", b" " * 1025
    yield "a visit", "/v1/tenant", b" " * (MIB + 1)
    yield "an order", "/v1/operator", b" " * (MIB + 1)


def invalid():
    yield "nesting", TEXT, b"[" * 20_000
    yield "messages", *chat(messages=[HELLO] * 10_001)
    yield "parts", *chat(messages=[HELLO | {"content": [{"type": "text", "text": "a"}] * 1001}])
    yield "n", *text(n=129)
    yield "n times the prompts", *text(n=128, prompt=["a"] * 128)
    yield "stops", *text(stop=["a"] * 5)
    yield "a stop", *text(stop="a" * 1001)
    yield "logit_bias", *text(logit_bias=dict.fromkeys(range(301), 1))
    yield "log-probabilities", *text(logprobs=21)
    yield "cache_salt", *text(cache_salt="a" * 1025)
    yield "prompt_cache_key", *text(prompt_cache_key="a" * 1025)
    yield "tools", *chat(tools=[tool(f"f{number}") for number in range(129)])
    yield "calls", *chat(messages=[{"role": "assistant", "tool_calls": [CALL] * 1001}, HELLO])
    yield "the tools' size", *chat(tools=[tool(description="a" * (MIB // 2))])
    yield "a schema's depth", *chat(tools=[tool(parameters=nested(33))])


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def test_requests(stage):
    parts = [stage.cap_memory(part, SPARE) for part in ("worker", "proxy")]
    slowest = {}
    for user in stage.users[:2]:
        headers = {"authorization": f"Bearer {user.token}"}
        for status, cases in ((413, too_large()), (400, invalid())):
            for name, route, body in cases:
                for content in (body, iter([body])):  # with a length, and in chunks
                    before = sum(map(cpu_seconds, parts))
                    reply = user.client.post(route, content=content, headers=headers)
                    slowest[sum(map(cpu_seconds, parts)) - before] = name
                    assert reply.status_code == status, (name, reply.text)
                    assert in_contract(status, reply.json()["error"]), name
    print(f"the slowest refusal, of {slowest[max(slowest)]}, took {max(slowest):.2f} s")
    assert max(slowest) < CPU_SECONDS

    owner = stage.tenants[0].tenant.as_owner()[1]
    heads = [nuisances.head(route, 1 << 40, owner) for route in (TEXT, "/v1/adapters")]
    heads += [b"GET /" + b"a" * 9000, b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 101 + b"\r\n"]
    for head, status in zip(heads, (b"413", b"413", b"400", b"400"), strict=True):
        with nuisances.connect(stage.appliance, seconds=20) as connection:
            connection.sendall(head)
            assert connection.recv(12) == b"HTTP/1.1 " + status
    assert all(part.is_running() for part in parts)
    stage.assert_sound()


@pytest.mark.parametrize(
    "command",
    [
        "verify {huge} --policy {policy}",
        "verify {url} --policy {huge}",
        "serve --simulate --config {huge}",
        "operator plans {huge} --url {url} --policy {policy}",
        "operator invite --file {huge}",
        "tenant agent --credential-file {huge} --policy {policy}",
        "evidence snp {huge} --cert {huge}",
        "evidence tdx {huge} --collateral {huge}",
        "policy init {huge}",
    ],
)
def test_files(appliance, tmp_path, command):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(8 << 30)  # all of it a hole
    arguments = command.format(huge=huge, url=appliance.url, policy=appliance.policy).split()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        ["prlimit", f"--data={512 * MIB}", *KEYTURN, *arguments],
        env=appliance.home.environment(),
        capture_output=True,
        text=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 2 and str(huge) in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and sum(after[:2]) - sum(before[:2]) < 3 * CPU_SECONDS
