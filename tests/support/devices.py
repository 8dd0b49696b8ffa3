"""Stand-ins for the kernel's configfs-tsm and for libnvidia-ml, over simulated chips."""

import errno
import os
import pickle
import struct
from dataclasses import replace
from pathlib import PosixPath
from urllib.parse import urlsplit
from uuid import UUID

import pynvml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from keyturn_attestation import roots
from keyturn_attestation.collect import devices, services
from keyturn_attestation.simulate import cpu, gpu, pki
from keyturn_attestation.verify import snp
from keyturn_attestation.verify.certificates import load

# Stated again, so that a wrong constant in a collector fails its tests.
REPORTS = "sys/kernel/config/tsm/report"
CCEL = "sys/firmware/acpi/tables/data/CCEL"
GUIDS = {
    "vcek": "63da758d-e664-4564-adc5-f4b93be8accd",
    "vlek": "a8074bc2-a25a-483e-aae6-39c045a0b8a1",
    "ask": "4ab7b379-bbac-4fe4-a02f-05aef327c782",
    "ark": "c0b406a4-a803-4952-9743-3fb6014cd0ae",
}


def pem(chain):
    return b"".join(load(der).public_bytes(Encoding.PEM) for der in chain)


def certificate_table(**certificates):
    offset, entries = 24 * (len(certificates) + 1), b""
    for name, data in certificates.items():
        entries += UUID(GUIDS[name]).bytes + struct.pack("<II", offset, len(data))
        offset += len(data)
    return entries + bytes(24) + b"".join(certificates.values())


class Board:
    """A machine under `root`. With no platform, it is a plain one with a GPU."""

    def __init__(self, root, platform, simulator, intel):
        self.root, self.platform, self.simulator, self.intel = root, platform, simulator, intel
        self.roots = replace(simulator.roots, intel=intel.root, simulated=False)
        self.tsm, self.nvml = Configfs(self), Library(root / "ready", simulator.gpu)
        for folder in ("dev", REPORTS, CCEL.removesuffix("CCEL")):
            (root / folder).mkdir(parents=True)
        (root / "dev/nvidiactl").touch()
        if device := {"snp": "sev-guest", "tdx": "tdx_guest"}.get(platform):
            (root / "dev" / device).touch()
        if platform == "tdx":
            (root / CCEL).write_bytes(intel.event_log.ljust(1 << 16, b"\xff"))

    def install(self, patch):
        """`patch` is a setattr. Only a board makes keyturn ask vendors, so it brings the fence."""
        patch(devices, "ROOT", self.tsm.mount())
        patch(roots, "vendor_roots", lambda: self.roots)
        patch(pynvml, "nvmlLib", self.nvml)
        patch(pynvml, "_nvmlGetFunctionPointer_cache", {})
        keep_to_loopback(patch)
        return self

    def save(self, folder):
        with (folder / "board.pickle").open("wb") as file:
            _Pickler(file).dump(self)

    @staticmethod
    def load(folder):
        return pickle.loads((folder / "board.pickle").read_bytes())


def keep_to_loopback(patch):
    exchange = services._exchange

    def fenced(url, *rest):
        assert urlsplit(url).hostname == "127.0.0.1", f"a test asked for {url}"
        return exchange(url, *rest)

    patch(services, "_exchange", fenced)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, ec.EllipticCurvePrivateKey):
            return pki.load_key, (pki.dump_key(value),)
        if isinstance(value, x509.Certificate):
            return load, (value.public_bytes(Encoding.DER),)
        if isinstance(value, x509.Name):
            return x509.Name.from_rfc4514_string, (value.rfc4514_string(),)
        return NotImplemented


class Configfs:
    """As in the kernel's Documentation/ABI/testing/configfs-tsm-report."""

    def __init__(self, board):
        self.board, self.requests = board, {}
        self.provider = {"snp": "sev_guest", "tdx": "tdx_guest"}.get(board.platform)
        self.chip, self.table, self.floor = board.simulator.cpu, b"", 0
        self.edits = []  # slices of an SNP report, with their values
        self.mkdir_error, self.read_errors = None, []
        self.intruder = self.empty = False

    def mount(self):
        kernel, reports = self, self.board.root / REPORTS

        class Mounted(PosixPath):
            def mkdir(self):
                kernel.mkdir(self.name) if reports.is_dir() else _fail(errno.ENOENT)

            def rmdir(self):
                del kernel.requests[self.name]

            def write_bytes(self, data):
                kernel.write(kernel.requests[self.parent.name], self.name, data)

            def read_bytes(self):
                if self.parent.parent != reports:
                    return super().read_bytes()
                return kernel.read(kernel.requests[self.parent.name], self.name)

        return Mounted(self.board.root)

    def mkdir(self, name):
        if error := self.mkdir_error or (not self.provider and errno.ENXIO):
            _fail(error)
        self.requests[name] = {"generation": 0, "privlevel": 0, "inblob": b""}

    def write(self, request, name, data):
        if name == "privlevel" and self.provider == "sev_guest":
            request[name] = int(data) if self.floor <= int(data) <= 3 else _fail(errno.EINVAL)
        elif name == "inblob":
            request[name] = data if len(data) <= 64 else _fail(errno.EFBIG)
        else:
            _fail(errno.EACCES)
        request["generation"] += 1

    def read(self, request, name):
        texts = {"provider": self.provider, "generation": request["generation"]}
        if self.provider == "sev_guest":
            texts["privlevel_floor"] = self.floor
            if name == "auxblob":
                return self.table
        if name == "outblob":
            return self.report(request)
        return f"{texts[name]}\n".encode() if name in texts else _fail(errno.ENOENT)

    def report(self, request):
        if self.intruder:
            self.write(request, "inblob", bytes(64))
        if self.read_errors:
            _fail(self.read_errors.pop(0))
        if len(request["inblob"]) != 64 or request["privlevel"] < self.floor:
            _fail(errno.EINVAL)
        if self.empty:
            return b""
        if self.provider == "tdx_guest":
            return self.board.intel.quote(request["inblob"]) + bytes(70)
        report = cpu.unsigned_report(self.chip, request["inblob"])
        for field, value in [(snp.VMPL, struct.pack("<I", request["privlevel"])), *self.edits]:
            report[field] = value
        return cpu.sign_report(self.chip, report)


def _fail(number):
    raise OSError(number, os.strerror(number))


class Library:
    """The C functions beneath the real pynvml. `errors` gives some of them a code to return.

    The ready state is a file, so that other processes see it.
    """

    def __init__(self, ready_file, signer):
        self.ready_file, self.gpus, self.errors = ready_file, [signer], {}
        self.state = {"environment": 2, "ccFeature": 1, "devToolsMode": 0, "multiGpuMode": 0}
        self.name, self.architecture, self.report_options = "NVIDIA H100 80GB HBM3", 9, {}
        ready_file.parent.mkdir(parents=True, exist_ok=True)
        ready_file.write_text("no")

    @property
    def ready(self):
        return self.ready_file.read_text() == "yes"

    def __getattr__(self, name):
        function = getattr(type(self), f"_{name.removeprefix('nvml')}")
        if self.errors.get(name) == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise AttributeError(name)

        def call(*arguments):
            targets = (getattr(argument, "_obj", argument) for argument in arguments)
            return self.errors.get(name) or function(self, *targets) or pynvml.NVML_SUCCESS

        return call

    def _InitWithFlags(self, flags):
        pass

    def _SystemGetDriverVersion(self, buffer, size):
        buffer.value = self.report_options.get("driver", gpu.DRIVER).encode()

    def _DeviceGetCount_v2(self, count):
        count.value = len(self.gpus)

    def _DeviceGetHandleByIndex_v2(self, index, handle):
        handle.contents, handle.index = handle._type_(), index.value

    def _DeviceGetName(self, handle, buffer, size):
        buffer.value = self.name.encode()

    def _DeviceGetArchitecture(self, handle, architecture):
        architecture.value = self.architecture

    def _SystemGetConfComputeState(self, state):
        for name, value in self.state.items():
            setattr(state, name, value)

    _SystemGetConfComputeSettings = _SystemGetConfComputeState

    def _DeviceGetConfComputeGpuCertificate(self, handle, answer):
        chain = pem(self.gpus[handle.index].chain)
        answer.attestationCertChain[: len(chain)] = chain
        answer.attestationCertChainSize = len(chain)

    def _DeviceGetConfComputeGpuAttestationReport(self, handle, answer):
        assert self.state["ccFeature"], "a GPU out of confidential mode has no report"
        report = gpu.report(self.gpus[handle.index], bytes(answer.nonce), **self.report_options)
        answer.attestationReport[: len(report)] = report
        answer.attestationReportSize = len(report) + 1  # as one published report has it

    def _SystemGetConfComputeGpusReadyState(self, state):
        state.value = self.ready

    def _SystemSetConfComputeGpusReadyState(self, state):
        """As in NVIDIA's open kernel module, going back to not ready is for good."""
        if self.ready_file.read_text() == "never":
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        self.ready_file.write_text("yes" if state.value else "never" if self.ready else "no")
        return None
