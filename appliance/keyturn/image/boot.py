"""Running a machine until it stops, or until it is told to."""

import logging
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from keyturn.errors import InputError, KeyturnError
from keyturn.files import exists
from keyturn.image.programs import program
from keyturn.image.qemu import QEMU, STOP, TPM, Vm
from keyturn.processes import Stop, die_with_parent

SHUTDOWN_SECONDS = 180

log = logging.getLogger("keyturn")


def commands(vm: Vm, folder: Path) -> list[list[str]]:
    """The last is QEMU's. An emulated machine gets a blank TPM in `folder`, for this boot alone."""
    for path in [vm.firmware, *vm.drives]:
        if not exists(path):
            maker = "keyturn image pack" if path.parent == vm.disks.folder else "make image"
            raise InputError(f"there is no {path}; `{maker}` writes it")
    swtpm = ["swtpm", "socket", "--tpm2", "--terminate", "--tpmstate", f"dir={folder}"]
    swtpm += ["--ctrl", f"type=unixio,path={folder / TPM}"]
    return [swtpm] * (vm.machine == "emulated") + [[QEMU, *vm.arguments(folder)]]


def script(vm: Vm) -> str:
    return " &\n".join(map(shlex.join, commands(vm, Path("EMPTY_FOLDER"))))


def run(vm: Vm) -> None:
    stop = Stop()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="keyturn-")))
        *helpers, qemu = commands(vm, folder)
        for command in helpers:
            helper = stack.enter_context(_started(command))
            while helper.poll() is None and not (folder / TPM).exists():
                time.sleep(0.02)
        machine = stack.enter_context(_started(qemu))
        log.info("booting; it will serve at https://%s:%d", vm.host, vm.port)
        while machine.poll() is None and not stop.asked:
            time.sleep(0.1)
        if not stop.asked:
            raise KeyturnError("the machine has stopped. If no reason is above, a disk failed")
        _shut_down(machine, folder / STOP)


def _shut_down(machine: subprocess.Popen[bytes], port: Path) -> None:
    log.info("stopping")
    for _ in range(SHUTDOWN_SECONDS):  # early in a boot, nothing listens yet
        with socket.socket(socket.AF_UNIX) as line, suppress(subprocess.TimeoutExpired):
            with suppress(OSError):
                line.connect(str(port))
                line.sendall(b"\n")
            machine.wait(1)
            return
    raise KeyturnError(f"the machine did not stop in {SHUTDOWN_SECONDS} s, and was switched off")


@contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [program(command[0]), *command[1:]],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,  # so that Ctrl-C does not pull the plug
        preexec_fn=die_with_parent(),
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
