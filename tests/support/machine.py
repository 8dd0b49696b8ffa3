"""The simulated image under QEMU, driven through the `keyturn` command as an operator would."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time

import keyturn
from image.builder.places import BIN, PROJECT
from keyturn.image.build import Build
from keyturn.image.disks import Disks
from keyturn.image.qemu import QEMU
from tests.support.appliance import Appliance, answers, eventually, stop

BOOT_SECONDS = 2400
SMALL = {"max_context": 256, "max_sequences": 4, "max_batch_tokens": 64, "cache_mib": 16}


def build_image(output, *options, project=PROJECT, **running):
    command = [sys.executable, "-m", "image.builder", "build", "--output", output, *options]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, **running)
    assert done.returncode == 0, done.stderr[-4000:]
    return Build(output)


def altered(path, old, new):
    """Replaces the file, which may be a link to another build's."""
    content = path.read_bytes()
    assert old in content and len(old) == len(new)
    path.unlink()
    path.write_bytes(content.replace(old, new))


class Machine(Appliance):
    at_the_last_moment = ""  # a command of the host's, after `image boot` has checked the disks

    def __init__(self, folder, model, build):
        super().__init__(folder, model)
        self.disks, self.wrapper = Disks(self.home.path / "disks"), folder / "bin" / QEMU
        self.wrapper.parent.mkdir()
        self.path = os.pathsep.join([str(self.wrapper.parent), str(BIN), os.environ["PATH"]])
        self.set_table("engine", **SMALL)
        self.set_table("parking", ram_mib=0, disk_mib=64)  # so that caches reach the disk at once
        self.pack(build)
        shutil.copy(self.disks.policy, self.policy)

    def pack(self, build):
        self.build = build
        self.pins = self.home.json("image", "pack", build.folder, "--state-gib", 2, PATH=self.path)

    def launch(self, *of_the_host):
        """A host can give QEMU whatever arguments it likes."""
        command = shlex.join([str(BIN / QEMU), *map(str, of_the_host)])
        self.wrapper.write_text(f'#!/bin/sh\n{self.at_the_last_moment}\nexec {command} "$@"\n')
        self.wrapper.chmod(0o755)
        self.launched = time.monotonic()
        booting = "image", "boot", self.build.folder, "--port", self.port
        self.process = self.home.spawn(*booting, log=self.log_file, PATH=self.path)

    def start(self, *of_the_host):
        boots = self.log.count("keyturn is serving.") if self.log_file.exists() else 0
        self.launch(*of_the_host)
        self.wait_for(lambda: self.log.count("keyturn is serving.") > boots)
        self.wait_for(lambda: answers(self.url))
        self.http = keyturn.http_client(self.url, policy=self.policy)  # it reads the policy once
        self.http.timeout = 900
        self.boot_seconds = round(time.monotonic() - self.launched)
        return self

    def wait_for(self, condition):
        eventually(lambda: self.process.poll() is not None or condition(), BOOT_SECONDS)
        assert self.process.poll() is None, self.log

    def stop(self):
        assert stop(self.process, 300) == 0, self.log

    def console_of_failed_boot(self, *of_the_host):
        self.launch(*of_the_host)
        eventually(lambda: self.process.poll() is not None or "The engine..." in self.log, 600)
        assert self.process.poll() == 1 and "The engine..." not in self.log, self.log
        return self.log

    def verdict(self, policy, status=0):
        return self.tenants.json("verify", self.url, "--policy", policy, status=status)

    def inspected(self):
        found = re.findall(r"INSPECTED (\w+) (\{.*\})", self.log)
        return {who: json.loads(facts) for who, facts in found}

    def disks_holding(self, needle):
        paths = [self.log_file, *self.disks.folder.iterdir()]
        search = ["grep", "--files-with-matches", "--fixed-strings", "--text", "-z", needle, *paths]
        return subprocess.run(search, capture_output=True, text=True).stdout.split()
