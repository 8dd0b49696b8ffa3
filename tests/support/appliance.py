"""A simulated appliance and its users, driven through the `keyturn` command."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import httpx2
import openai
import tomlkit

import keyturn
from keyturn.client.keyfile import KeyFile
from keyturn.files import read_json
from keyturn_attestation.simulate.simulator import Simulator
from tests.support.device import ENGINE, ON_CUDA

HOOKS = Path(__file__).parent / "hooks"
KEYTURN = [sys.executable, "-m", "keyturn"]


@cache
def simulator():
    return Simulator.create()  # its RSA keys take seconds


def users_environment(**more):
    """Without what this process has set for its own vLLM, which the engine must set for itself."""
    ours = "KEYTURN_ENGINE_DEVICE", "TRITON_INTERPRET"
    return {name: value for name, value in os.environ.items() if name not in ours} | more


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.05)
    return result


def answers(url):
    try:
        return httpx2.get(f"{url}/healthz", verify=False).status_code == 200
    except httpx2.TransportError:
        return False


def stop(process, seconds=60):
    """Its exit status. One that hangs is aborted, which puts its stack in its log."""
    process.terminate()
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)
        return process.wait(seconds)


def start_proxy(appliance):
    port = free_port()
    process = appliance.tenants.spawn(
        *("proxy", "--url", appliance.url, "--policy", appliance.policy, "--port", port),
        log=appliance.folder / "proxy.log",
    )
    eventually(lambda: answers(f"http://127.0.0.1:{port}"))
    return f"http://127.0.0.1:{port}/v1", process


class Home:
    """One party's machine."""

    def __init__(self, path):
        self.path = path
        self.processes = []

    def environment(self, **more):
        return users_environment(**{"KEYTURN_HOME": str(self.path)} | more)

    def run(self, *arguments, status=0, **environment):
        done = subprocess.run(
            [*KEYTURN, *map(str, arguments)],
            env=self.environment(**environment),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def token(self, name, *options):
        return self.run("tenant", "token", name, *options).stdout.strip()

    def key_file(self, name):
        return read_json(self.path / "tenants" / f"{name}.key", KeyFile)

    def copy(self, path):
        """Another machine with the same files. Its processes are stopped with this one's."""
        other = Home(shutil.copytree(self.path, path))
        other.processes = self.processes
        return other

    def spawn(self, *arguments, log, **environment):
        self.path.mkdir(mode=0o700, exist_ok=True)
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*KEYTURN, *map(str, arguments)],
                env=self.environment(PYTHONFAULTHANDLER="1", **environment),
                stdout=output,
                stderr=output,
                cwd=self.path,
            )
        self.processes.append(process)
        return process

    def close(self):
        for process in self.processes:
            stop(process)


class Appliance:
    start_seconds = 300

    def __init__(self, folder, model, patches=(), engine_settings=""):
        self.folder, self.patches, self.model = folder, patches, model
        self.home, self.tenants = Home(folder / "appliance"), Home(folder / "tenants")
        self.temporary = Path(tempfile.mkdtemp())  # short enough for a socket's path
        self.log_file, self.policy = folder / "appliance.log", folder / "policy.toml"
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.home.run("operator", "init", "--model", model)
        with (self.home.path / "appliance.toml").open("a") as settings:
            settings.write(engine_settings)
        if ON_CUDA:
            self.set_table("engine", **ENGINE)
        (self.home.path / "simulator.json").write_text(simulator().model_dump_json())

    def set_cache_mode(self, mode):
        settings = self.home.path / "appliance.toml"
        settings.write_text(f'cache_mode = "{mode}"\n{settings.read_text()}')

    def set_table(self, table, **values):
        """Before the start: `set_table("sharing", pool_q=1.0)`."""
        path = self.home.path / "appliance.toml"
        settings = tomlkit.parse(path.read_text())
        settings[table].update(values)
        path.write_text(tomlkit.dumps(settings))

    def launch(self):
        self.process = self.home.spawn(
            *("serve", "--simulate", "--port", self.port),
            log=self.log_file,
            KEYTURN_TEST_PATCHES=",".join(self.patches),
            PYTHONPATH=str(HOOKS),
            TMPDIR=str(self.temporary),
        )
        return self.process

    def start(self):
        self.launch()
        self.wait_until_healthy()
        if not self.policy.exists():  # tenants keep the policy that they were first given
            shutil.copy(self.home.path / "simulated-policy.toml", self.policy)
            self.http = keyturn.http_client(self.url, policy=self.policy)
        return self

    def wait_until_healthy(self):
        eventually(lambda: self.process.poll() is not None or answers(self.url), self.start_seconds)
        assert self.process.poll() is None, self.log

    def stop(self):
        assert stop(self.process) == 0, self.log

    def restart(self):
        self.stop()
        self.start()

    def pids(self, part):
        return [int(pid) for pid in re.findall(rf"started the {part}, pid (\d+)", self.log)]

    def kill(self, part):
        """Kill a part, and wait until the appliance has started another."""
        before = self.pids(part)
        os.kill(before[-1], signal.SIGKILL)
        eventually(lambda: self.pids(part) != before)

    def close(self):
        self.tenants.close()
        self.home.close()
        shutil.rmtree(self.temporary)

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def files_holding(self, needle):
        paths = [self.log_file, *self.home.path.rglob("*"), *self.temporary.rglob("*")]
        return [path for path in paths if path.is_file() and needle in path.read_bytes()]

    def invite(self, name, *options):
        return self.home.run("operator", "invite", name, *options).stdout.strip()

    def run_onboard(self, name, invite, *more, url=None, policy=None, **options):
        more += "--invite", invite, "--url", url or self.url, "--policy", policy or self.policy
        return self.tenants.run("tenant", "onboard", name, *more, **options)

    def onboard(self, name, *options):
        """Returns a token."""
        self.run_onboard(name, self.invite(name), *options)
        return self.tenants.token(name)

    def operator(self, *arguments, **options):
        """An order's JSON answer."""
        place = "--url", self.url, "--policy", self.policy
        return self.home.json("operator", *arguments, *place, **options)

    def openai(self, token):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=token, http_client=self.http, max_retries=0
        )

    def request(self, token, route="/v1/completions", headers=None, **fields):
        ask = {"messages": [{"role": "user", "content": "hi"}]} if "chat" in route else {}
        return self.http.build_request(
            "POST",
            route,
            headers={"authorization": f"Bearer {token}", **(headers or {})},
            content=json.dumps({"model": self.model.name, **(ask or {"prompt": "hi"}), **fields}),
        )

    def post(self, *args, **fields):
        return self.http.send(self.request(*args, **fields))

    def outcome(self, token):
        """`ok`, or the error's code."""
        response = self.post(token, max_tokens=1)
        return "ok" if response.status_code == 200 else response.json()["error"]["code"]
