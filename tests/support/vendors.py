"""One loopback server that stands in for AMD's KDS, Intel's PCS, and NVIDIA's RIM and OCSP."""

import base64
import hashlib
import json
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import ocsp

from keyturn_attestation.collect import services, store, tsm
from keyturn_attestation.collect.sources import CollateralSettings
from keyturn_attestation.simulate import cpu, gpu, pki
from keyturn_attestation.verify import snp
from keyturn_attestation.verify.certificates import load, name_of
from tests.support import azure
from tests.support.appliance import simulator
from tests.support.devices import Board, keep_to_loopback, pem
from tests.support.intel import Intel

SERVICES = ("amd_kds", "intel_pcs", "intel_root_crl", "nvidia_rim", "nvidia_ocsp")
SPL = {
    "fmcSPL": "fmc",
    "blSPL": "bootloader",
    "teeSPL": "tee",
    "snpSPL": "snp",
    "ucodeSPL": "microcode",
}
KDS_PAUSE = 10
NOT_FOUND = (404, {}, b"")


@cache
def _rim(make, signer, version):
    return make(pki.Signer.model_validate_json(signer), version=version)


class Clock:
    """Takes the place of the `time` module. Sleeping moves it on at once."""

    def __init__(self):
        self.ahead, self.sleeps = 0.0, []

    def time(self):
        return time.time() + self.ahead

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.ahead += seconds


def another_chip(like, product="Genoa", signer="VCEK", chip_id=None, **tcb):
    """Its authorities have the keys of `like`'s, since RSA keys take seconds."""
    key = pki.load_key(like.key) if tcb else pki.p384()
    values = {name: bytes([2, 1, level]) for name, level in (cpu.TCB | tcb).items()}
    if signer == "VLEK":
        values["cloud provider"] = b"\x16\x05cloud"
    else:
        values["chip id"] = chip_id or hashlib.sha512(pki.dump_key(key)).digest()
    extensions = [x509.UnrecognizedExtension(snp.EXTENSIONS[name], values[name]) for name in values]
    ask, ark = map(pki.load_key, like.issuer_keys)
    authority = f"SEV-VLEK-{product}" if signer == "VLEK" else f"SEV-{product}"
    keys = {f"ARK-{product}": ark, authority: ask, f"SEV-{signer}": key}
    made = pki.Signer.issue(keys, extensions)
    if product != "Genoa":
        return made
    shared = like.chain[1 if signer == "VCEK" else 2 :]
    return made.model_copy(update={"chain": made.chain[: -len(shared)] + shared})


class Vendors:
    """`script[service]` lists answers to give first, and `broken[service]` is one to give always.

    An answer is a status, headers and a body, or a function of the honest one.
    """

    def __init__(self, simulator, intel, clock=time):
        self.simulator, self.intel, self.clock = simulator, intel, clock
        self.chips, self.gpus = [simulator.cpu], [simulator.gpu]
        self.rim_signers = [simulator.rim]
        self.drivers = [gpu.DRIVER]
        self.revoked = []  # certificates as DER, or Intel's Keys
        self.ocsp_options, self.intel_options = {}, {}
        self.script, self.broken = defaultdict(list), {}
        self.asked, self.headers, self._kds_free = [], {}, 0
        self.throttles = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.vendors = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def settings(self, **changes):
        return CollateralSettings(**{name: f"{self.url}/{name}" for name in SERVICES} | changes)

    def toml(self, **changes):
        given = self.settings(**changes).model_dump(mode="json", exclude_none=True)
        return "\n[collateral]\n" + "".join(f'{name} = "{given[name]}"\n' for name in given)

    def paths(self, service):
        return [path for asked, path in self.asked if asked == service]

    def answer(self, target, headers, body):
        url = urlsplit(target)
        service, _, path = url.path[1:].partition("/")
        self.asked.append((service, f"/{path}?{url.query}".removesuffix("?")))
        self.headers[service] = headers
        chosen = self.script[service].pop(0) if self.script[service] else self.broken.get(service)
        if chosen and not callable(chosen):
            return chosen
        honest = getattr(self, f"_{service}")(path, dict(parse_qsl(url.query)), body)
        return chosen(*honest) if chosen else honest

    def _now(self):
        return datetime.fromtimestamp(int(self.clock.time()), UTC)

    def _amd_kds(self, path, query, body):
        if self.throttles:
            if (wait := self._kds_free - self.clock.time()) > 0:
                return 429, {"Retry-After": str(int(wait) + 1)}, b""
            self._kds_free = self.clock.time() + KDS_PAUSE
        kind, version, product, resource = path.split("/")
        authority = f"Simulated SEV-{'VLEK-' * (kind == 'vlek')}{product}"
        levels = {SPL[name]: bytes([2, 1, int(level)]) for name, level in query.items()}
        for chip in self.chips:
            if version != "v1" or name_of(load(chip.chain[1])) != authority:
                continue
            if resource == "cert_chain":
                return 200, {}, pem(chip.chain[1:])
            if resource == "crl":
                serials = [load(der).serial_number for der in self.revoked if der in chip.chain]
                return 200, {}, cpu.crl(chip, self._now(), serials)
            held = {each.oid: each.value.public_bytes() for each in load(chip.chain[0]).extensions}
            named = {name: held[oid] for name, oid in snp.EXTENSIONS.items() if oid in held}
            if named == levels | {"chip id": bytes.fromhex(resource)}:
                return 200, {}, chip.chain[0]
        return NOT_FOUND

    def _intel(self):
        revoked = [key for key in self.revoked if not isinstance(key, bytes)]
        return json.loads(self.intel.collateral(self._now(), revoked=revoked, **self.intel_options))

    def _intel_pcs(self, path, query, body):
        parts = self._intel()

        def signed(field, member, header):
            text = f'{{"{member}":{parts[field]},"signature":"{parts[f"{field}_signature"]}"}}'
            return 200, {header: quote(parts[f"{field}_issuer_chain"], safe="")}, text.encode()

        match path:
            case "tdx/certification/v4/tcb" if query["fmspc"].lower() == self.intel.fmspc:
                return signed("tcb_info", "tcbInfo", "TCB-Info-Issuer-Chain")
            case "tdx/certification/v4/qe/identity":
                return signed("qe_identity", "enclaveIdentity", "SGX-Enclave-Identity-Issuer-Chain")
            case "sgx/certification/v4/pckcrl":
                if query["ca"] not in name_of(self.intel.pck_ca.certificate).lower():
                    return 400, {}, b""
                encoding = Encoding.DER if query.get("encoding") == "der" else Encoding.PEM
                crl = x509.load_der_x509_crl(bytes.fromhex(parts["pck_crl"])).public_bytes(encoding)
                return 200, {"SGX-PCK-CRL-Issuer-Chain": quote(parts["pck_crl_issuer_chain"])}, crl
            case "sgx/certification/v4/rootcacrl":  # only a PCCS has this
                return 200, {}, parts["root_ca_crl"].encode()
        return NOT_FOUND

    def _intel_root_crl(self, path, query, body):
        return 200, {}, bytes.fromhex(self._intel()["root_ca_crl"])

    def _nvidia_rim(self, path, query, body):
        name, signer = path.removeprefix("v1/rim/"), self.rim_signers[-1].model_dump_json()
        if (driver := name.removeprefix("NV_GPU_DRIVER_GH100_")) in self.drivers:
            xml = _rim(gpu.driver_rim, signer, driver)
        elif name == "NV_GPU_VBIOS_1010_0200_882_96009F0001":
            xml = _rim(gpu.vbios_rim, signer, gpu.VBIOS)
        else:
            return NOT_FOUND
        document = {"id": name, "rim": base64.b64encode(xml).decode(), "rim_format": "TCG"}
        return 200, {"Content-Type": "application/json"}, json.dumps(document).encode()

    def _nvidia_ocsp(self, path, query, body):
        if self.headers["nvidia_ocsp"]["content-type"] != "application/ocsp-request":
            return 415, {}, b""
        request = ocsp.load_der_ocsp_request(body)
        known = [(signer, der) for signer in self.gpus for der in signer.chain[1:-1]]
        known += [(signer, der) for signer in self.rim_signers for der in signer.chain[:-1]]
        for signer, der in known:
            if load(der).serial_number == request.serial_number:
                status = ocsp.OCSPCertStatus["REVOKED" if der in self.revoked else "GOOD"]
                options = {"status": status, "issued": self._now()} | self.ocsp_options
                return 200, {}, gpu.ocsp_answer(signer, der, **options)
        return ocsp_error("UNAUTHORIZED")


def ocsp_error(name):
    response = ocsp.OCSPResponseBuilder.build_unsuccessful(ocsp.OCSPResponseStatus[name])
    return 200, {}, response.public_bytes(Encoding.DER)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, headers, content = self.server.vendors.answer(self.path, self.headers, body)
        try:
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in [content] if isinstance(content, bytes) else content:
                self.wfile.write(chunk)
        except ConnectionError:  # the client has had enough
            pass

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


# Fixtures, for test modules to import.


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (services, store, tsm):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def vendors(clock, monkeypatch):
    keep_to_loopback(monkeypatch.setattr)
    with closing(Vendors(simulator(), _intel(), clock)) as server:
        yield server


@pytest.fixture
def make_board(tmp_path, monkeypatch):
    with ExitStack() as stack:

        def make(platform):
            board = Board(tmp_path / "root", platform, simulator(), _intel())
            if platform == "azure":
                tpm = stack.enter_context(azure.swtpm(tmp_path)).provision(simulator().cpu)
                (board.root / "dev/tpmrm0").symlink_to(tpm.device)
            return board.install(monkeypatch.setattr)

        yield make


_intel = cache(Intel)
