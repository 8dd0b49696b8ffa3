"""Fetching, keeping and renewing collateral, against stand-ins for the vendors."""
# ruff: noqa: F811

import json
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import quote

import httpx2
import pytest
from cryptography.x509.ocsp import OCSPCertStatus
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from keyturn_attestation.collect import collateral as keeping
from keyturn_attestation.collect import intel as pcs
from keyturn_attestation.collect import nvidia as gpu_sources
from keyturn_attestation.collect import services, store
from keyturn_attestation.collect.collateral import Collateral
from keyturn_attestation.collect.sources import CollateralSettings
from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.evidence import GpuEvidence, SnpEvidence, TdxEvidence
from keyturn_attestation.roots import vendor_roots
from keyturn_attestation.simulate import cpu, gpu, pki
from keyturn_attestation.verify import appraisal, nvidia, ocsp, rim, snp, tdx
from keyturn_attestation.verify.certificates import parsing, read_certificates
from tests.support.appliance import eventually, free_port
from tests.support.intel import Intel
from tests.support.vendors import (  # noqa: F401
    NOT_FOUND,
    SERVICES,
    Vendors,
    another_chip,
    clock,
    ocsp_error,
    vendors,
)

DATA, NONCE = bytes(range(64)), bytes(range(32))
HOUR, DAY = 3600, 86_400
KINDS = ["snp", "tdx", "gpu"]
DOWN = (503, {}, b"")


def snp_report(chip, *edits, offered=()):
    report = cpu.unsigned_report(chip, DATA)
    for field, value in edits:
        report[field] = value
    return SnpEvidence(report=cpu.sign_report(chip, report), chain=list(offered))


class Rig:
    def __init__(self, vendors, cache):
        self.vendors, self.cache, simulator = vendors, cache, vendors.simulator
        self.roots = replace(simulator.roots, intel=vendors.intel.root)
        self.bare = {
            "snp": snp_report(simulator.cpu),
            "tdx": vendors.intel.evidence(DATA).model_copy(update={"collateral": ""}),
            "gpu": self.gpu(),
        }
        self.restart()

    def gpu(self, **options):
        signer = self.vendors.simulator.gpu
        return GpuEvidence(report=gpu.report(signer, NONCE, **options), chain=signer.chain)

    def restart(self, **settings):
        self.collateral = Collateral(self.vendors.settings(**settings), self.cache, self.roots)
        self.vendors.asked.clear()

    def add_chip(self, chip):
        self.vendors.chips.append(chip)
        self.roots = replace(self.roots, amd=self.roots.amd | chip.root)
        self.restart()
        return chip

    def get(self, part):
        return self.collateral.complete(self.bare[part] if isinstance(part, str) else part)

    def faults(self, part):
        """What a tenant would say."""
        evidence = self.get(part)
        if isinstance(evidence, GpuEvidence):
            checks, _ = nvidia.verify(evidence, NONCE, self.roots, store.now())
        else:
            checks, _ = appraisal.verify_cpu(evidence, DATA, self.roots, store.now())
        return "; ".join(f"{check.name}: {check.detail}" for check in checks if not check.passed)

    def break_all(self, answer):
        self.vendors.broken = dict.fromkeys(SERVICES, answer)

    def later(self, seconds):
        self.vendors.clock.ahead += seconds
        return self.collateral.refresh()


@pytest.fixture
def rig(vendors, tmp_path):
    return Rig(vendors, tmp_path / "cache")


@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ("snp", {"amd_kds": 3}),
        ("tdx", {"intel_pcs": 3, "intel_root_crl": 1}),
        ("gpu", {"nvidia_rim": 2, "nvidia_ocsp": 6}),
    ],
)
def test_each_piece_is_fetched_once_and_from_its_own_vendor(rig, vendors, kind, asked):
    assert rig.faults(kind) == rig.faults(kind) == "" and rig.collateral.refresh() == []
    assert {name: len(vendors.paths(name)) for name, _ in vendors.asked} == asked
    rig.restart()
    assert rig.faults(kind) == "" and not vendors.asked


def test_the_defaults_are_the_vendors_and_a_pccs_has_the_root_crl(rig, vendors):
    assert CollateralSettings().url("intel_root_crl").endswith(".intel.com/IntelSGXRootCA.der")
    rig.restart(intel_root_crl=None, intel_pcs=f" {vendors.url}/intel_pcs/ ")
    assert rig.faults("tdx") == ""
    assert "/sgx/certification/v4/rootcacrl" in vendors.paths("intel_pcs")


@pytest.mark.parametrize(
    "url", ["mirror", "file:///etc", "https://", "https://a:b@c", "http://a?b"]
)
def test_a_mirror_must_be_a_plain_url(url):
    with pytest.raises(ValidationError, match="should be http"):
        CollateralSettings(amd_kds=url)


def test_a_version_2_report_finds_its_product_and_remembers_it(rig, vendors):
    chip = rig.add_chip(another_chip(vendors.simulator.cpu, "Milan"))
    bare = snp_report(chip, (snp.VERSION, struct.pack("<I", 2)), (snp.CPUID, bytes(3)))
    assert rig.faults(bare) == "" and rig.get(bare).chain == chip.chain
    rig.restart()
    assert rig.faults(bare) == "" and not vendors.asked


def test_a_vlek_comes_from_the_host_and_its_chain_from_amd(rig, vendors):
    chip = rig.add_chip(another_chip(vendors.simulator.cpu, signer="VLEK"))
    edits = (snp.SIGNER_INFO, struct.pack("<I", 1 << 2)), (snp.CHIP_ID, bytes(64))
    assert rig.faults(snp_report(chip, *edits, offered=chip.chain[:1])) == ""
    assert vendors.paths("amd_kds") == ["/vlek/v1/Genoa/cert_chain", "/vlek/v1/Genoa/crl"]
    with pytest.raises(CollectionFailed, match="only the host can give"):
        rig.get(snp_report(chip, *edits))


def test_a_new_tcb_needs_a_new_vcek_though_the_host_offers_the_old(rig, vendors):
    old = vendors.simulator.cpu
    new = rig.add_chip(another_chip(old, microcode=87))
    assert rig.faults(snp_report(old, offered=old.chain[:1])) == ""
    assert len(vendors.asked) == 2
    upgraded = snp_report(new, (snp.TCBS["reported"] + 7, 87), offered=old.chain[:1])
    assert rig.faults(upgraded) == "" and rig.get(upgraded).chain == new.chain
    assert vendors.paths("amd_kds")[2].endswith("?blSPL=10&teeSPL=0&snpSPL=27&ucodeSPL=87")


def test_a_new_driver_needs_a_new_rim(rig, vendors, clock):
    assert rig.faults("gpu") == ""
    upgraded = rig.gpu(driver="590.44.01")
    for _ in range(2):
        with pytest.raises(CollectionFailed, match=r"GH100_590\.44\.01 answered 404"):
            rig.get(upgraded)
    assert len(vendors.paths("nvidia_rim")) == 3  # challenges do not make it ask again
    vendors.drivers.append("590.44.01")
    assert rig.later(60) == [] and rig.faults(upgraded) == ""


def test_intels_signed_text_is_kept_byte_for_byte(rig, vendors):
    honest = json.loads(json.loads(vendors.intel.collateral())["tcb_info"])
    text = json.dumps(honest | {"note": "é, 1.0 and }"}, indent=1)
    signature = vendors.intel.tcb_signer.sign(text.encode()).hex()
    body = f'{{ "signature": "{signature}",\n "tcbInfo" : {text} }}'.encode()
    vendors.script["intel_pcs"] = [lambda status, headers, _: (status, headers, body)]
    assert json.loads(rig.get("tdx").collateral)["tcb_info"] == text


def test_a_mirrors_loose_pem_is_tidied(rig, vendors):
    def loose(status, headers, body):
        return status, {name: quote("# Intel\n") + pem for name, pem in headers.items()}, body

    vendors.broken["intel_pcs"] = loose
    assert rig.faults("tdx") == ""


@given(st.binary(max_size=30), st.integers(0, 60))
def test_a_damaged_answer_from_intel_is_refused_or_cut_exactly(noise, at):
    honest = b'{"tcbInfo":{"id":"TDX","list":[[1],{}]},"signature":"00ff"}'
    body = honest[:at] + noise + honest[at + 1 :]
    answer = httpx2.Response(200, headers={"TCB-Info-Issuer-Chain": ""}, content=body)
    try:
        with parsing("the answer"):
            assert (
                json.loads(pcs._extract_document("tcb_info", answer))["tcb_info"].encode() in body
            )
    except InvalidEvidence as error:
        assert "answer" in str(error)


def test_amds_rate_limit_is_waited_out(rig, vendors, clock):
    vendors.throttles = True
    assert rig.faults("snp") == ""
    assert len(vendors.asked) == 5 and len(clock.sleeps) == 2 and min(clock.sleeps) > 5


@pytest.mark.parametrize("spell", [lambda _: "600", lambda now: formatdate(now + 600, usegmt=True)])
def test_a_long_retry_after_is_obeyed_without_waiting(rig, vendors, clock, spell):
    vendors.script["amd_kds"] = [(429, {"Retry-After": spell(clock.time())}, b"")]
    with pytest.raises(CollectionFailed, match="429 Too Many Requests"):
        rig.get("snp")
    assert rig.later(500) and len(vendors.asked) == 1 and not clock.sleeps
    assert rig.later(200) == [] and rig.faults("snp") == ""


def test_a_passing_error_is_retried(rig, vendors, clock):
    vendors.script["intel_pcs"] = [(500, {}, b""), (503, {"Retry-After": "soon"}, b"")]
    assert rig.faults("tdx") == "" and [round(pause) for pause in clock.sleeps] == [1, 2]


def drip():
    for _ in range(100):
        time.sleep(0.02)
        yield b"x"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda *_: (200, {}, drip()), "did not answer in 0.1 s"),
        ((200, {}, bytes(1 << 20)), "sent more than 512 KiB"),
        ((200, {"Content-Encoding": "gzip"}, b"\x1f\x8b"), "gave no usable"),
        ((302, {"Location": "/nvidia_rim/elsewhere"}, b""), "answered 302"),
        ((403, {}, b""), "answered 403"),
    ],
)
def test_bad_manners_are_named(rig, vendors, monkeypatch, answer, message):
    monkeypatch.setattr(services, "REQUEST_SECONDS", 0.1 if callable(answer) else 15)
    monkeypatch.setattr(services, "ATTEMPTS", 1)
    vendors.broken["amd_kds"] = answer
    with pytest.raises(CollectionFailed, match=message):
        rig.get("snp")
    assert not vendors.paths("nvidia_rim")


def test_a_proxy_is_used(rig, vendors, monkeypatch):
    closed = f"http://127.0.0.1:{free_port()}/amd_kds"
    rig.restart(amd_kds=closed)
    with pytest.raises(CollectionFailed, match=f"cannot reach {closed}"):
        rig.get("snp")
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", vendors.url)
    rig.restart(amd_kds=closed)
    assert rig.faults("snp") == ""


def test_nvidias_key_goes_to_nvidia_alone(rig, vendors, monkeypatch):
    monkeypatch.setenv("KEYTURN_NVIDIA_API_KEY", "secret\n")
    assert [rig.faults(kind) for kind in KINDS] == [""] * 3
    sent = {name for name in SERVICES if vendors.headers[name]["authorization"] == "Bearer secret"}
    assert sent == {"nvidia_rim", "nvidia_ocsp"}


def test_renewal_comes_well_before_expiry(rig, vendors):
    before = {kind: rig.get(kind) for kind in KINDS}
    assert rig.later(HOUR + 1) == []
    assert [rig.get(kind) == before[kind] for kind in KINDS] == [True, True, False]
    assert rig.later(DAY) == []
    assert all(rig.get(kind) != before[kind] and not rig.faults(kind) for kind in KINDS)


def test_the_old_outlasts_an_outage_with_few_requests(rig, vendors, clock, caplog):
    before = rig.get("gpu")
    rig.restart()
    rig.get("gpu")
    rig.break_all(DOWN)
    clock.ahead += HOUR
    assert [rig.later(30) for _ in range(60)] == [[]] * 60
    assert rig.get("gpu") == before and not rig.faults("gpu") and not clock.sleeps
    assert 3 < len(vendors.asked) < 20 and "503" in caplog.text
    assert "503" in rig.later(DAY)[0] and "has expired" in rig.faults("gpu")
    vendors.broken = {}
    assert rig.later(HOUR) == [] and not rig.faults("gpu") and not rig.collateral.troubles


def test_a_challenge_does_not_wait_for_a_renewal(rig, vendors):
    before, go_on = rig.get("snp"), threading.Event()
    vendors.asked.clear()
    vendors.script["amd_kds"] = [lambda *honest: go_on.wait(10) and honest]
    with ThreadPoolExecutor() as pool:
        renewal = pool.submit(rig.later, DAY + 1)
        eventually(lambda: vendors.asked)
        assert rig.get("snp") == before and not renewal.done()
        go_on.set()
    assert rig.get("snp").crl != before.crl


def test_the_background_thread_outlives_errors_and_logs_each_once(rig, monkeypatch, caplog):
    outcomes = iter([lambda: 1 / 0, lambda: ["down"], lambda: ["down"], exit])
    monkeypatch.setattr(keeping, "CHECK_SECONDS", 0)
    monkeypatch.setattr(rig.collateral, "refresh", lambda: next(outcomes)())
    with pytest.raises(SystemExit):
        rig.collateral.keep_fresh()
    assert "ZeroDivisionError" in caplog.messages[0] and caplog.text.count("down") == 1


def altered(status, headers, body):
    at = len(body) // 3
    return status, headers, body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :]


@pytest.mark.parametrize(
    "answer",
    [
        (200, {}, b""),
        (200, {}, b"<html>Please sign in</html>"),
        (200, {}, b"[" * 100_000),
        (200, {}, b'{"rim": 1, "signature": null}'),
        lambda status, headers, body: (status, headers, body[:-40]),
        altered,
        ocsp_error("TRY_LATER"),
        NOT_FOUND,
    ],
)
def test_garbage_replaces_nothing(rig, answer):
    assert_nothing_is_replaced(rig, answer, KINDS)


def assert_nothing_is_replaced(rig, answer, kinds):
    def state():
        return [rig.get(kind) for kind in kinds], {p: p.read_bytes() for p in rig.cache.iterdir()}

    before = state()
    rig.break_all(answer)
    for copy in rig.collateral._store._copies.values():
        copy.due = 0
    assert rig.later(60) == [] and state() == before and rig.collateral.troubles


def test_another_signers_answers_replace_nothing(rig, vendors, clock):
    simulator = vendors.simulator.model_copy(update={"rim": gpu.create_rim_signer()})
    with closing(Vendors(simulator, Intel(), clock)) as forger:
        forger.ocsp_options = {
            "responder": (simulator.rim.chain[0], pki.load_key(simulator.rim.key))
        }
        forger.rim_signers.insert(0, vendors.simulator.rim)
        rig.get("tdx"), rig.get("gpu")
        vendors.answer = forger.answer
        assert_nothing_is_replaced(rig, None, ["tdx", "gpu"])


def test_a_signed_unknown_replaces_nothing(rig, vendors):
    before = rig.get("gpu")
    vendors.ocsp_options = {"status": OCSPCertStatus.UNKNOWN}
    assert rig.later(2 * HOUR) == [] and rig.get("gpu") == before
    assert "neither good nor revoked" in rig.collateral.troubles[0]


def test_a_genuine_answer_to_another_question_is_refused(rig, vendors):
    vendors.intel_options = {"tcb_info": {"fmspc": "00A06D080000"}}
    with pytest.raises(CollectionFailed, match="expected a document for"):
        rig.get("tdx")
    vendors.drivers.append("590.44.01")
    other = vendors.answer("/nvidia_rim/v1/rim/NV_GPU_DRIVER_GH100_590.44.01", {}, b"")
    vendors.script["nvidia_rim"] = [other]
    with pytest.raises(CollectionFailed, match=f"expected the RIM for {gpu.DRIVER}"):
        rig.get("gpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_revocation_is_passed_on_and_no_replay_undoes_it(rig, vendors, kind):
    assert rig.faults(kind) == ""
    good = {path: path.read_bytes() for path in rig.cache.iterdir()}
    vendors.revoked = [vendors.simulator.cpu.chain[1], vendors.intel.pck]
    vendors.revoked.append(vendors.simulator.gpu.chain[1])
    assert rig.later(2 * HOUR if kind == "gpu" else DAY + 1) == []
    assert "revoked" in rig.faults(kind)
    for path, data in good.items():
        path.write_bytes(data)
    assert rig.later(60) == [] and "revoked" in rig.faults(kind)


def test_a_new_rim_is_used_only_once_its_signer_has_answers(rig, vendors):
    old = vendors.simulator.rim
    key, authority = pki.p384(), pki.load_key(old.issuer_keys[0])
    leaf = pki.certificate("RIM Signer", key, "RIM L3 CA", authority, False)
    new = old.model_copy(update={"key": pki.dump_key(key), "chain": [leaf, *old.chain[1:]]})
    before = rig.get("gpu")
    vendors.rim_signers.append(new)
    vendors.broken["nvidia_ocsp"] = DOWN
    assert rig.later(DAY + 1) and rig.get("gpu") == before
    vendors.broken = {}
    assert rig.later(HOUR) == [] and not rig.faults("gpu")
    assert rim.chain_of(rig.get("gpu").driver_rim) == new.chain


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(altered(0, 0, path.read_bytes())[2]),
        lambda path: path.write_bytes(b""),
        lambda path: os.truncate(path, 1 << 32),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: (path.unlink(), path.mkdir()),
    ],
)
def test_damage_on_disk_is_a_miss(rig, vendors, damage):
    for kind in KINDS:
        rig.get(kind)
    files = list(rig.cache.iterdir())
    for path in files:
        damage(path)
    rig.restart()
    assert [rig.faults(kind) for kind in KINDS] == [""] * 3
    assert len(vendors.asked) == len(files) == 15


def test_one_of_intels_files_cannot_stand_in_for_another(rig, vendors):
    rig.get("tdx")
    path = rig.cache / "intel-qe-identity.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tcb_info": "{}"}))
    rig.restart()
    assert rig.faults("tdx") == "" and len(vendors.asked) == 1


def test_a_cache_that_cannot_be_written_stops_nothing(rig):
    rig.cache.write_text("a file")
    assert rig.faults("snp") == "" and "cannot write" in rig.collateral.troubles[0]


@pytest.mark.parametrize(("kind", "count"), [("snp", 3), ("tdx", 4), ("gpu", 5)])
def test_a_folder_names_what_it_lacks_and_notices_new_files(rig, vendors, tmp_path, kind, count):
    folder = tmp_path / "folder"
    connected = Collateral(vendors.settings(), folder, rig.roots)
    rig.restart(folder=folder)
    with pytest.raises(CollectionFailed, match="run `keyturn collateral") as refusal:
        rig.get(kind)
    assert str(refusal.value).count(" is missing") == count and not vendors.asked
    first = connected.complete(rig.bare[kind])
    assert rig.get(kind) == first and not rig.faults(kind)

    vendors.asked.clear()
    assert "has expired" in rig.later(50 * DAY)[0] and not vendors.asked
    assert connected.refresh() == rig.collateral.refresh() == [] and not rig.faults(kind)


def at(clock, *date):
    clock.ahead = datetime(*date, tzinfo=UTC).timestamp() - time.time()


@pytest.fixture
def real(vendors, tmp_path):
    return Collateral(vendors.settings(), tmp_path / "cache", vendor_roots())


def test_amds_real_answers(real, vendors, clock, vectors):
    def read(name):
        return (vectors / "snp" / name).read_bytes()

    at(clock, 2026, 7, 1)
    chain = read("roots/milan/ask.pem") + read("roots/milan/ark.pem")
    answers = [chain, read("crl/milan.der"), read("milan-v2/vcek.der")]
    vendors.script["amd_kds"] = [NOT_FOUND] * 3 + [(200, {}, body) for body in answers]
    evidence = real.complete(SnpEvidence(report=read("milan-v2/report.bin"), chain=[]))
    checks, _ = snp.verify(evidence, evidence.report[snp.REPORT_DATA], real.roots, store.now())
    assert all(check.passed for check in checks)

    turin = SnpEvidence(report=read("turin-v5/report.bin"), chain=[])
    with pytest.raises(CollectionFailed):  # the vectors have no CRL for it
        real.complete(turin)
    chip = turin.report[snp.CHIP_ID][:8].hex()
    query = "fmcSPL=1&blSPL=1&teeSPL=1&snpSPL=4&ucodeSPL=81"
    assert vendors.paths("amd_kds")[-1] == f"/vcek/v1/Turin/{chip}?{query}"


@pytest.mark.parametrize(
    ("name", "date"), [("v4-uptodate", (2025, 7, 1)), ("v5-uptodate", (2026, 4, 1))]
)
def test_intels_real_answers(real, vendors, clock, vectors, name, date):
    at(clock, *date)
    parts = json.loads((vectors / "tdx" / name / "collateral.json").read_text())
    vendors._intel = lambda: parts
    quote = (vectors / "tdx" / name / "quote.bin").read_bytes()
    vendors.intel = SimpleNamespace(
        fmspc=tdx.platform_unverified(quote)[0], pck_ca=vendors.intel.pck_ca
    )
    evidence = real.complete(TdxEvidence(quote=quote, collateral=""))
    assert tdx.verify(evidence, None, real.roots, store.now())[1].status == "UpToDate"


def test_nvidias_real_answers(vendors, clock, vectors, tmp_path):
    """At no time were the device's answers and the RIMs' all fresh."""
    sample = vectors / "nvidia/h100-550"
    chain = read_certificates((sample / "chain.pem").read_bytes())
    files = {
        "NV_GPU_DRIVER_GH100_550.90.07.xml": sample / "driver-rim.xml",
        "NV_GPU_VBIOS_1010_0200_882_96009F0001.xml": sample / "vbios-rim.xml",
    }
    for pair, level in zip(ocsp.pairs(chain, device=True), (4, 3, 2), strict=True):
        files[gpu_sources._ocsp(pair).name] = vectors / f"nvidia/ocsp/device-l{level}.der"
    for name, path in files.items():
        (tmp_path / name).symlink_to(path)
    at(clock, 2025, 8, 21, 12)
    offline = Collateral(vendors.settings(folder=tmp_path), tmp_path / "cache", vendor_roots())
    with pytest.raises(CollectionFailed) as refusal:
        offline.complete(GpuEvidence(report=(sample / "report.bin").read_bytes(), chain=chain))
    assert str(refusal.value).count(" is missing") == 4
    assert not any(name in str(refusal.value) for name in files)
