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
from keyturn.image.qemu import QEMU, Vm
from keyturn.processes import Stop, die_with_parent

SHUTDOWN_SECONDS = 180
PRESS_SECONDS = 2
NEGOTIATE = b'{"execute": "qmp_capabilities"}\n'
PRESS_POWER_BUTTON = b'{"execute": "system_powerdown"}\n'

log = logging.getLogger("keyturn")


def commands(vm: Vm, folder: Path) -> list[list[str]]:
    """The last is QEMU's. An emulated machine gets a blank TPM in `folder`, for this boot alone."""
    for path in [vm.firmware, *vm.drives]:
        if not exists(path):
            maker = "keyturn image pack" if path.parent == vm.disks.folder else "make image"
            raise InputError(f"there is no {path}; `{maker}` writes it")
    tpm = folder / "tpm.sock"
    swtpm = ["swtpm", "socket", "--tpm2", "--terminate", "--tpmstate", f"dir={folder}"]
    swtpm += ["--ctrl", f"type=unixio,path={tpm}"]
    return [swtpm] * (vm.machine == "emulated") + [[QEMU, *vm.arguments(tpm)]]


def script(vm: Vm) -> str:
    return " &\n".join(map(shlex.join, commands(vm, Path("EMPTY_FOLDER"))))


def run(vm: Vm) -> None:
    stop = Stop()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="keyturn-")))
        *helpers, qemu = commands(vm, folder)
        for command in helpers:
            helper = stack.enter_context(_started(command))
            while helper.poll() is None and not (folder / "tpm.sock").exists():
                time.sleep(0.02)
        monitor, theirs = map(stack.enter_context, socket.socketpair())
        qemu += ["-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control"]
        machine = stack.enter_context(_started(qemu, theirs.fileno()))
        log.info("booting; it will serve at https://%s:%d", vm.host, vm.port)
        while machine.poll() is None and not stop.asked:
            time.sleep(0.1)
        if not stop.asked:
            raise KeyturnError("the machine has stopped. If no reason is above, a disk failed")
        _shut_down(machine, monitor)


def _shut_down(machine: subprocess.Popen[bytes], monitor: socket.socket) -> None:
    log.info("stopping")
    for message in [NEGOTIATE] + [PRESS_POWER_BUTTON] * (SHUTDOWN_SECONDS // PRESS_SECONDS):
        with suppress(subprocess.TimeoutExpired):  # early in a boot, nothing listens yet
            monitor.sendall(message)
            machine.wait(PRESS_SECONDS)
            return
    raise KeyturnError(
        f"the machine did not stop within {SHUTDOWN_SECONDS} s, and was switched off"
    )


@contextmanager
def _started(command: list[str], *descriptors: int) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [program(command[0]), *command[1:]],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        pass_fds=descriptors,
        start_new_session=True,  # so that Ctrl-C does not pull the plug
        preexec_fn=die_with_parent(),
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
