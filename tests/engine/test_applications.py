"""Other people's clients, unchanged, through `keyturn proxy` to the real engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.support.appliance import start_proxy, stop

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[2] / "examples"
NODE_PACKAGE = "openai@7.83.0"
LETTERS = dict.fromkeys(b"abcdefgh", 100)


class Wind(BaseModel):
    up: bool


@pytest.fixture(scope="module")
def settings(served):
    """All that an application is told."""
    base_url, proxy = start_proxy(served)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", base_url)
        patch.setenv("OPENAI_API_KEY", served.onboard("applications"))
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("LANGCHAIN_TRACING_V2", "false")
        yield os.environ
    stop(proxy)


def run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.long
def test_langchain(settings):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI, OpenAI

    model = ChatOpenAI(model="tiny", max_retries=0, stream_usage=True)
    brief = {"max_tokens": 4, "logit_bias": LETTERS, "seed": 1}
    whole = model.invoke([("system", "Be brief."), ("human", "Hello")], **brief)
    first, *rest = model.stream([("system", "Be brief."), ("human", "Hello")], **brief)
    streamed = first + rest
    assert len(whole.content) == streamed.usage_metadata["output_tokens"] == 4
    assert streamed.content == whole.content

    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Wind, method=method).invoke("Wind?"), Wind)

    calling = model.bind_tools([Wind], tool_choice="any", parallel_tool_calls=False)
    history = [HumanMessage("Wind?"), calling.invoke("Wind?")]
    history.append(ToolMessage("calm", tool_call_id=history[-1].tool_calls[0]["id"]))
    first, *rest = calling.stream(history)
    (call,) = (first + rest).tool_calls
    assert call["name"] == "Wind" and Wind(**call["args"])

    texts = OpenAI(model="tiny", max_tokens=4, logit_bias={"97": 100}).batch(["Fog", "Tide"])
    assert texts == ["aaaa"] * 2


@pytest.mark.long
def test_the_openai_package_of_node(settings, tmp_path):
    quietly = "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"
    run("npm", "install", "--prefix", tmp_path, *quietly, NODE_PACKAGE)
    script = shutil.copy(Path(__file__).with_name("node_client.mjs"), tmp_path)
    assert run("node", script) == "done\n"


def test_curl(settings):
    def curl(**fields):
        """With curl's own content type, which is a form's."""
        body = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], **fields}
        header = f"Authorization: Bearer {settings['OPENAI_API_KEY']}"
        url = f"{settings['OPENAI_BASE_URL']}/chat/completions"
        return run("curl", "-sSN", url, "-H", header, "-d", "@-", input=json.dumps(body))

    asked = {"max_tokens": 3, "logit_bias": {"97": 100}}
    assert json.loads(curl(**asked))["choices"][0]["message"]["content"] == "aaa"
    *events, done, _ = curl(**asked, stream=True).split("\n\n")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content", "") for delta in deltas) == "aaa" and done == "data: [DONE]"
    # For a body of this size, curl waits for `100 Continue`.
    assert json.loads(curl(**asked, user="a" * (2 << 20)))["usage"]["completion_tokens"] == 3


def test_the_example_for_node(settings):
    assert run("node", EXAMPLES / "chat.mjs", "Wind?").endswith("\n")


def test_the_example_for_python(settings, served, tmp_path):
    chat = [sys.executable, EXAMPLES / "chat.py", served.url]
    assert run(*chat, served.policy, "Wind?").endswith("\n")
    (other := tmp_path / "policy.toml").write_text(
        re.sub("names:.{4}", "names:0000", served.policy.read_text())
    )
    refused = subprocess.run([*chat, other, "Wind?"], capture_output=True, text=True)
    assert "model: expected" in refused.stderr and "Traceback" not in refused.stderr
