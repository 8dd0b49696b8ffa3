"""`keyturn serve`: runs the attester, the engine and the gateway, and restarts the last two."""

import ctypes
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
from typing import NoReturn

from filelock import FileLock, Timeout

from keyturn.errors import ApiError, KeyturnError
from keyturn.files import home, private_folder, read_text, read_toml
from keyturn.model_files import link_model
from keyturn.runtime import Runtime, call
from keyturn.settings import Settings

RESTART_SECONDS = 1
STOP_SECONDS = 40  # longer than the gateway gives running streams
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1

log = logging.getLogger("keyturn")


class Process:
    """One part of the appliance, in a process group of its own."""

    def __init__(self, name: str, runtime: Runtime, listener: socket.socket | None = None) -> None:
        self.name, self._runtime = name, runtime
        self._descriptors = [listener.fileno()] if listener else []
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
        self._process.wait()

    def _start(self) -> None:
        (self._runtime.folder / f"{self.name}.sock").unlink(missing_ok=True)
        prctl = ctypes.CDLL(None).prctl
        # -P keeps the working directory's files from being imported.
        command = [sys.executable, "-P", "-m", f"keyturn.{self.name}", str(self._runtime.folder)]
        self._process = subprocess.Popen(
            command + [str(descriptor) for descriptor in self._descriptors],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            env=os.environ | {"TMPDIR": str(self._runtime.folder)},
            pass_fds=self._descriptors,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        log.info("started the %s, pid %d", self.name, self._process.pid)


def serve(config: Path, port: int | None) -> None:
    """Run a simulated appliance until it is told to stop."""
    settings = read_toml(config, Settings)
    _limit_resources()
    for stop in STOP_SIGNALS:
        if stop == signal.SIGTERM or signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, _exit)

    with ExitStack() as stack:
        stack.enter_context(_lock_state())
        listener = stack.enter_context(_listen(settings.port if port is None else port))
        runtime = Runtime(Path(stack.enter_context(_runtime_folder())))
        # All parts work from the one copy that the attester hashes.
        runtime.settings_file.write_text(read_text(config), encoding="utf-8")
        settings = runtime.settings()
        link_model(settings.model, config.parent, runtime.model, settings.revision)

        def start(name: str, listener: socket.socket | None = None) -> Process:
            process = Process(name, runtime, listener)
            stack.callback(process.stop)
            return process

        attester = start("attester")
        _wait_until(runtime.attester.exists, attester)
        engine, gateway = start("engine"), start("gateway", listener)
        _wait_until(runtime.gateway_ready.exists, attester, engine, gateway)
        _wait_until(lambda: _engine_answers(runtime), attester, engine, gateway)
        log.info("serving %s at https://%s:%d", settings.model_name, *listener.getsockname())
        log.info("SIMULATED, with the policy %s", home() / "simulated-policy.toml")

        while attester.alive:
            for process in (engine, gateway):
                if not process.alive:
                    process.restart()
            time.sleep(0.2)
        raise KeyturnError("the attester stopped, and the appliance cannot go on without it")


def _exit(*_: object) -> NoReturn:
    for stop in STOP_SIGNALS:  # a second one would abandon the clean-up
        signal.signal(stop, signal.SIG_IGN)
    log.info("stopping")
    sys.exit(0)


def _wait_until(ready: Callable[[], bool], *needed: Process) -> None:
    while not ready():
        for process in needed:
            if not process.alive:
                raise KeyturnError(f"the {process.name} could not start, for the reason above")
        time.sleep(0.05)


def _engine_answers(runtime: Runtime) -> bool:
    try:
        return bool(call(runtime.engine, "/release-key"))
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


def _listen(port: int) -> socket.socket:
    """Opened here, so that connections wait rather than fail while the gateway restarts."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise KeyturnError(f"cannot listen on port {port}: {cause}") from None


def _limit_resources() -> None:
    """Children inherit these. A core dump would hold keys and prompts."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Path("/proc/self/coredump_filter").write_text("0")  # a piped core pattern ignores the limit
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
