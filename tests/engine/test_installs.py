"""The demo, from this checkout and from packages installed outside it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.appliance import answers, eventually, free_port, users_environment

ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools" / "bin" / "uv"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_demo(output):
    assert "Accepted" in output and output.endswith("Stopped cleanly.\n")
    marks = re.findall(r"^(ok  |FAIL|--  )  (.{17})", output, re.MULTILINE)
    assert {mark for mark, _ in marks} == {"ok  "} and ("ok  ", "release manifest ") in marks
    first, repeat, other = map(int, re.findall(r"(\d+) of \d+ prompt tokens", output))
    assert (first, other) == (0, 0) and repeat > 0


@pytest.mark.engine
def test_demo_on_smollm2():
    output = run(sys.executable, ROOT / "examples" / "demo.py")
    check_demo(output)
    assert len(re.findall(r"^(acme|globex): A lighthouse \w+", output, re.MULTILINE)) == 3


@pytest.fixture
def newest():
    found = subprocess.run([UV, "python", "find", "--no-project", "3.15"], capture_output=True)
    if found.returncode:
        pytest.skip("Python 3.15 is not installed")
    return found.stdout.decode().strip()


@pytest.fixture
def repository(tmp_path):
    """A repository of the files as they are now, committed or not."""
    copy = tmp_path / "repository"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "test"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_install_outside_the_checkout_does_the_same_job(
    source, repository, tmp_path, tiny_llama
):
    if source == "wheel":
        run(UV, "build", "--python", sys.executable, "--out-dir", tmp_path, repository)
        location = next(tmp_path.glob("*.whl")).as_uri()
    else:
        location = f"git+{repository.as_uri()}"
    venv, pins = tmp_path / "venv", tmp_path / "pins.txt"
    locked = (ROOT / "locks" / "requirements.txt").read_text()
    pins.write_text("\n".join(re.findall(r"^\S+==\S+", locked, re.MULTILINE)))

    def install(*packages):
        run(UV, "pip", "install", "--python", venv, "--constraint", pins, *packages)

    try:
        run(UV, "venv", "--python", sys.executable, venv)
        install(f"keyturn @ {location}")
        names = re.findall(r"^[\w-]+", run(UV, "pip", "freeze", "--python", venv), re.MULTILINE)
        assert "keyturn" in names and not {"torch", "vllm", "numpy", "flask"} & set(names)
        run(venv / "bin" / "keyturn", "operator", "init")
        light = "import keyturn.client.proxy, keyturn.client.agent; keyturn.http_client"
        roots = "from keyturn_attestation.roots import vendor_roots; vendor_roots()"
        roots += "; import signxml, keyturn_attestation.verify.keyless as k; k._verifier(k.ROOT)"
        run(venv / "bin" / "python", "-c", f"{light}; {roots}", cwd=tmp_path)

        install(f"keyturn[appliance] @ {location}", "openai")
        demo = shutil.copy(ROOT / "examples" / "demo.py", tmp_path)
        shutil.rmtree(repository)
        environment = users_environment(PYTHONDONTWRITEBYTECODE="")
        check_demo(run(venv / "bin" / "python", demo, tiny_llama, cwd=tmp_path, env=environment))
    finally:
        shutil.rmtree(venv, ignore_errors=True)  # gigabytes


@pytest.mark.install
def test_a_tenant_on_the_newest_python(newest, repository, tmp_path, appliance):
    run(UV, "venv", "--python", newest, venv := tmp_path / "venv")
    run(UV, "pip", "install", "--python", venv, repository, "openai")
    tenant = venv / "bin" / "keyturn", "tenant"
    where = "--url", appliance.url, "--policy", appliance.policy
    run(*tenant, "onboard", "newest", "--invite", appliance.invite("newest"), *where)
    token = run(*tenant, "token", "newest").strip()
    application = f"""if True:
        import keyturn, openai
        http = keyturn.http_client({appliance.url!r}, policy={str(appliance.policy)!r})
        client = openai.OpenAI(base_url="{appliance.url}/v1", api_key={token!r}, http_client=http)
        print(client.models.list().data[0].id)"""
    assert run(venv / "bin" / "python", "-c", application, cwd=tmp_path) == "m\n"


@pytest.mark.install
@pytest.mark.long
def test_the_dockerfiles_steps_give_a_working_proxy(newest, repository, tmp_path, appliance, token):
    """On this machine, with only the files that a build would get."""
    (source := tmp_path / "source").mkdir()
    sent = re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    run(f"cp -r --parents {' '.join(sent)} {source}", cwd=repository, shell=True)
    (tmp_path / "python").symlink_to(newest)
    environment = users_environment(PATH=f"{tmp_path}:{os.defpath}")
    steps = (ROOT / "Dockerfile").read_text().replace("/opt/", f"{tmp_path}/")
    for step in re.findall("^RUN (.*)", steps, re.MULTILINE):
        run(step, cwd=source, env=environment, shell=True)

    entry, port = json.loads(steps.partition("ENTRYPOINT")[2]), free_port()
    command = [*entry, "--url", appliance.url, "--port", str(port)]
    given = {"KEYTURN_POLICY": appliance.policy.read_text(), "KEYTURN_ALLOW_SIMULATED": "1"}
    with subprocess.Popen(command, env=given | {"HOME": "/nonexistent"}) as proxy:
        try:
            eventually(lambda: answers(f"http://127.0.0.1:{port}"))
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=token)
            assert client.models.list().data[0].id == "m"
        finally:
            proxy.terminate()
