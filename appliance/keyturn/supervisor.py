"""`keyturn serve`: runs the attester, the engine and the gateway, and restarts the last two."""

import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from keyturn.errors import ApiError, InputError, KeyturnError
from keyturn.files import home, parse_toml, private_folder
from keyturn.model_files import link_model
from keyturn.processes import Stop, die_with_parent
from keyturn.runtime import Runtime, call, delete_parked
from keyturn.settings import Settings
from keyturn.supplies import Supplies

RESTART_SECONDS = 1
STOP_SECONDS = 40  # longer than the gateway gives running streams
KILL_SECONDS = 5
BACKLOG = 4096  # socket.SOMAXCONN is 128 in some builds of Python

log = logging.getLogger("keyturn")


class Process:
    """One part of the appliance, in a process group of its own."""

    def __init__(
        self, name: str, runtime: Runtime, *arguments: object, listener: socket.socket | None = None
    ) -> None:
        self.name, self._runtime = name, runtime
        self._descriptors = [listener.fileno()] if listener else []
        self._arguments = [runtime.folder, *arguments, *self._descriptors]
        self._start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def restart(self) -> None:
        log.warning("the %s stopped with status %s", self.name, self._process.returncode)
        self.stop()
        time.sleep(RESTART_SECONDS)
        self._start()

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):  # its own children may have outlived it
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # as when it is stuck on a disk
            self._process.wait(KILL_SECONDS)

    def _start(self) -> None:
        (private_folder(self._runtime.folder / self.name) / "socket").unlink(missing_ok=True)
        environment = os.environ | {"TMPDIR": str(self._runtime.folder)}
        environment.pop("NOTIFY_SOCKET", None)  # no part speaks for the whole
        # -P keeps the working directory's files from being imported.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"keyturn.{self.name}", *map(str, self._arguments)],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            env=environment,
            pass_fds=self._descriptors,
            start_new_session=True,
            preexec_fn=die_with_parent(),
        )
        log.info("started the %s, pid %d", self.name, self._process.pid)


def serve(config: Path, port: int | None, simulate: bool) -> None:
    """Run the appliance until it is told to stop."""
    supplies = Supplies.gather(config)
    settings = parse_toml(supplies.settings, Settings, config)
    _limit_resources()
    stop = Stop()

    with ExitStack() as stack:
        stack.enter_context(_lock_state())
        host = "127.0.0.1" if simulate else settings.host
        listener = stack.enter_context(_listen(host, settings.port if port is None else port))
        runtime = Runtime(Path(stack.enter_context(_runtime_folder())))
        # All parts work from the one copy that the attester hashes.
        supplies.lay_out(runtime)
        _link_parked(runtime, settings.relative_to(config.parent.absolute()))
        runtime.adapters.symlink_to(private_folder(home() / "adapters"))
        stack.callback(delete_parked, runtime.parked)
        with stop.interrupting():
            link_model(settings.model, config.parent, runtime.model, settings.revision)

        def start(name: str, *arguments: object, listener: socket.socket | None = None) -> Process:
            process = Process(name, runtime, *arguments, listener=listener)
            stack.callback(process.stop)
            return process

        def wait_until(ready: Callable[[], bool], *needed: Process) -> None:
            while not ready():
                stop.exit_if_asked()
                for process in needed:
                    if not process.alive:
                        message = f"the {process.name} could not start, for the reason above"
                        raise KeyturnError(message)
                time.sleep(0.05)

        attester = start("attester", config.parent.absolute(), "simulated" if simulate else "real")
        wait_until(runtime.attester.exists, attester)
        engine, gateway = start("engine"), start("gateway", listener=listener)
        wait_until(runtime.gateway_ready.exists, attester, engine, gateway)
        wait_until(lambda: _engine_answers(runtime), attester, engine, gateway)
        address = f"[{host}]" if ":" in host else host
        log.info(
            "serving %s at https://%s:%d", settings.model_name, address, listener.getsockname()[1]
        )
        if simulate:
            log.info("SIMULATED, with the policy %s", home() / "simulated-policy.toml")

        while attester.alive:
            for process in (engine, gateway):
                stop.exit_if_asked()
                if not process.alive:
                    process.restart()
            time.sleep(0.1)
        stop.exit_if_asked()  # a service manager may have signalled every process at once
        raise KeyturnError("the attester stopped, and the appliance cannot go on without it")


def _link_parked(runtime: Runtime, settings: Settings) -> None:
    folder = settings.parking.folder or home() / "parked"
    try:
        runtime.parked.symlink_to(private_folder(folder))
    except OSError as error:
        raise InputError(f"cannot park in {folder}: {error.strerror}") from None


def _engine_answers(runtime: Runtime) -> bool:
    try:
        return bool(call(runtime.engine, "/release-key", timeout=1))  # a stop must not wait long
    except ApiError:
        return False


def _runtime_folder() -> tempfile.TemporaryDirectory[str]:
    # A socket's path has 107 bytes at most, and vLLM's names take 36 of them.
    fits = len(os.fsencode(tempfile.gettempdir())) <= 50
    return tempfile.TemporaryDirectory(prefix="keyturn-", dir=None if fits else "/tmp")


def _lock_state() -> FileLock:
    lock = FileLock(private_folder(home()) / "serve.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise KeyturnError(f"another appliance is running from {home()}") from None
    return lock


def _listen(host: str, port: int) -> socket.socket:
    """Opened here, so that connections wait rather than fail while the gateway restarts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise KeyturnError(f"cannot listen on {host}, port {port}: {cause}") from None


def _limit_resources() -> None:
    """Children inherit these. A core dump would hold keys and prompts."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Path("/proc/self/coredump_filter").write_text("0")  # a piped core pattern ignores the limit
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
