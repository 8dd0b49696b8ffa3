"""The whole story on a simulated appliance: verify, onboard, chat, rotate, erase, stop.

Usage: python examples/demo.py [MODEL_NAME_OR_FOLDER]
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import httpx2
import openai

import keyturn

KEYTURN = [sys.executable, "-m", "keyturn"]
MESSAGES: list[openai.types.chat.ChatCompletionMessageParam] = [
    {"role": "system", "content": "You are a concise assistant for a lighthouse museum."},
    {"role": "user", "content": "In one sentence, what is a lighthouse for?"},
]


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def run(*arguments: str) -> str:
    done = subprocess.run([*KEYTURN, *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}keyturn {arguments[0]} failed")
    return done.stdout.strip()


def wait_until_healthy(url: str, appliance: subprocess.Popen[bytes]) -> None:
    while appliance.poll() is None:
        try:
            # This asks nothing secret, and trusts nothing that it hears.
            if httpx2.get(f"{url}/healthz", verify=False).status_code == 200:
                return
        except httpx2.TransportError:
            pass
        time.sleep(0.5)
    sys.exit("the appliance did not start")


def connect(name: str, url: str, policy: str) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=run("tenant", "token", name),
        http_client=keyturn.http_client(url, policy=policy),
        max_retries=0,
    )


def chat(name: str, url: str, policy: str) -> int:
    """Stream an answer, and return how many of the prompt's tokens came from the cache."""
    with connect(name, url, policy) as client:
        stream = client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=MESSAGES,
            max_tokens=40,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        print(f"{name}: ", end="")
        for chunk in stream:
            for choice in chunk.choices:
                print(choice.delta.content or "", end="", flush=True)
    assert chunk.usage and chunk.usage.prompt_tokens_details
    cached = chunk.usage.prompt_tokens_details.cached_tokens or 0
    print(f"\n  {cached} of {chunk.usage.prompt_tokens} prompt tokens came from the cache")
    return cached


def probe(name: str, url: str, policy: str) -> str:
    """Send the same prompt for one token: `hit`, `miss`, or the error's code."""
    with connect(name, url, policy) as client:
        try:
            usage = client.chat.completions.create(
                model=client.models.list().data[0].id, messages=MESSAGES, max_tokens=1
            ).usage
            assert usage and usage.prompt_tokens_details
            outcome = "hit" if usage.prompt_tokens_details.cached_tokens else "miss"
        except openai.APIStatusError as error:
            outcome = str(error.code)
    print(f"{name} sends the prompt again: {outcome}")
    return outcome


def story(url: str, home: Path) -> None:
    step("Write a policy that trusts the signer of its release")
    policy = str(home / "policy.toml")
    release = str(home / "simulated-release.json"), "--key", str(home / "simulated-release.pub")
    roots = "--simulated", str(home / "simulated-policy.toml")
    print(run("policy", "init", *release, *roots, "--follow", "--output", policy))

    step("Verify its evidence")
    print(run("verify", url, "--policy", policy))

    step("Onboard two tenants, each with a key of its own")
    for name in ("acme", "globex"):
        invite = run("operator", "invite", name)
        print(run("tenant", "onboard", name, "--url", url, "--invite", invite, "--policy", policy))

    step("acme asks a question")
    first = chat("acme", url, policy)
    step("acme asks again, and hits its own cache")
    repeat = chat("acme", url, policy)
    step("globex sends the identical prompt, and gets no hit")
    other = chat("globex", url, policy)

    step("acme rotates its key, and its old blocks no longer hit")
    print(run("tenant", "rotate", "acme"))
    later = [probe("acme", url, policy)]
    step("acme erases its key and cache, and globex keeps its own")
    print(run("tenant", "erase", "acme"))
    later += [probe(name, url, policy) for name in ("acme", "globex")]
    if first or other or not repeat or later != ["miss", "key_not_released", "hit"]:
        sys.exit("the cache did not behave as promised")


def main(model: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"https://127.0.0.1:{port}"

    with tempfile.TemporaryDirectory(prefix="keyturn-demo-") as home:
        os.environ.update(KEYTURN_HOME=home, KEYTURN_ALLOW_SIMULATED="1")
        os.environ["no_proxy"] = "127.0.0.1," + urllib.request.getproxies().get("no", "")
        step("Start a simulated appliance (about half a minute)")
        run("operator", "init", *(["--model", *model] if model else []))
        appliance = subprocess.Popen([*KEYTURN, "serve", "--simulate", "--port", str(port)])
        try:
            wait_until_healthy(url, appliance)
            story(url, Path(home))
            step("Stop")
        finally:
            appliance.terminate()
            status = appliance.wait()
    if status:
        sys.exit(f"the appliance stopped with status {status}")
    print("Stopped cleanly.")


if __name__ == "__main__":
    main(sys.argv[1:])
