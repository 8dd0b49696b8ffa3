"""Added to a test image, which has no login. Prints what the process that runs it can do."""

import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

PROGRAMS = "agetty apt bash dpkg login mount passwd pip sshd su sudo sulogin swapon"
PATH = "/usr/bin:/usr/sbin:/opt/python/bin"


def can(action, *arguments):
    try:
        action(*arguments)
    except OSError, subprocess.CalledProcessError:
        return False
    return True


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def connect(path):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(path)


def write_and_run(folder):
    program = shutil.copy("/usr/bin/true", Path(folder, f"program-{os.getpid()}"))
    try:
        run(program)
    finally:
        program.unlink()


def run_from_memory():
    file = ctypes.CDLL(None).memfd_create(b"program", 0)
    os.write(file, Path("/usr/bin/true").read_bytes())
    subprocess.run([f"/proc/self/fd/{file}"], pass_fds=[file], check=True)


def run_from_memory_if_allowed():
    setting = Path("/proc/sys/vm/memfd_noexec")
    before = setting.read_text()
    setting.write_text("0")
    try:
        run_from_memory()
    finally:
        setting.write_text(before)


def follow_link(folder):
    (link := Path(folder, f"link-{os.getpid()}")).symlink_to("/etc/hosts")
    try:
        link.read_text()
    finally:
        link.unlink()


def read(path):
    return Path(path).read_text().strip()


def of_process():
    mounts = {line.split()[4] for line in read("/proc/self/mountinfo").splitlines()}
    folders = [path for path in mounts if Path(path).is_dir()]
    runnable = [folder for folder in folders if can(write_and_run, folder)]
    status = dict(line.split(":", 1) for line in read("/proc/self/status").splitlines())
    return {
        "uid": os.getuid(),
        "capabilities": int(status["CapBnd"], 16),
        "filtered": int(status["Seccomp"]) == 2,
        "interfaces": re.findall(r"(\w+):", read("/proc/self/net/dev")),
        "tpm": can(os.open, "/dev/tpmrm0", os.O_RDWR),
        "sockets": [n for n in ("attester", "engine") if can(connect, f"/run/keyturn/{n}/socket")],
        "whole_disk": can(os.listdir, "/run/state/disk"),
        "changes_settings": can(open, "/run/keyturn/appliance.toml", "a"),
        "runs_from": sorted(runnable),
        "runs_from_memory": can(run_from_memory),
        "follows_links": [f for f in ("/tmp", "/var/lib/keyturn") if can(follow_link, f)],
    }


def of_machine():
    tcp = [
        line.split() for kind in ("tcp", "tcp6") for line in read(f"/proc/net/{kind}").split("\n")
    ]
    tcp = [row for row in tcp if row[3] == "0A"]  # listening
    scores = json.loads(run("systemd-analyze", "security", "--json=short"))
    return {
        "could_run_from_memory": can(run_from_memory_if_allowed),
        "modules": [line.split()[0] for line in read("/proc/modules").splitlines()],
        "lockdown": read("/sys/kernel/security/lockdown"),
        "loads_module": can(run, "modprobe", "loop"),
        "has_module": can(run, "modinfo", "loop"),
        "swaps": read("/proc/swaps").splitlines()[1:],
        "core_pattern": read("/proc/sys/kernel/core_pattern"),
        "console_level": int(read("/proc/sys/kernel/printk").split()[0]),
        "ports": [int(row[1].rpartition(":")[2], 16) for row in tcp],
        "firewall": "policy drop" in run("nft", "list", "ruleset"),
        "programs": [name for name in PROGRAMS.split() if shutil.which(name, path=PATH)],
        "set_id": run("find", "/usr", "-xdev", "-type", "f", "-perm", "/6000").split(),
        "exposure": {score["unit"]: float(score["exposure"]) for score in scores},
    }


if __name__ == "__main__":
    who = sys.argv[1]
    print("INSPECTED", who, json.dumps(of_process() | (of_machine() if who == "root" else {})))
