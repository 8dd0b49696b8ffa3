"""The vTPM collector, against swtpm."""

import hashlib
import struct
from datetime import UTC, datetime

import pytest

from keyturn_attestation.collect import vtpm
from keyturn_attestation.collect.vtpm import Command, Vtpm
from keyturn_attestation.errors import CollectionFailed
from keyturn_attestation.evidence import AzureEvidence
from keyturn_attestation.simulate import cpu
from keyturn_attestation.simulate.paravisor import Paravisor
from keyturn_attestation.verify import appraisal, azure
from keyturn_policies.hardware import AzureRules
from tests.support import azure as paravisor
from tests.support.appliance import simulator

NONCE = bytes(range(32))
COLLECTING = [Command.NV_READ_PUBLIC, Command.NV_READ, Command.QUOTE, Command.PCR_READ]
EVENT = hashlib.sha256(b"an event").digest()


@pytest.fixture
def blank(tmp_path):
    with paravisor.swtpm(tmp_path) as tpm:
        yield tpm


@pytest.fixture(scope="module")
def provisioned(tmp_path_factory):
    with paravisor.swtpm(tmp_path_factory.mktemp("swtpm")) as tpm:
        yield tpm.provision(simulator().cpu)


@pytest.fixture
def tpm(provisioned, monkeypatch):
    monkeypatch.setattr(vtpm, "FIRST_PAUSE_SECONDS", 0)
    provisioned.intercept = lambda code, command: None
    provisioned.store(report_for(provisioned))
    return provisioned


def report_for(tpm, user_data=bytes(64)):
    claims = paravisor.runtime_claims(paravisor.jwk(tpm.modulus), user_data=user_data)
    return paravisor.hcl_report(simulator().cpu, claims)


def verified(tpm):
    device, chip, now = Vtpm(tpm.device), simulator().cpu, datetime.now(UTC)
    evidence = AzureEvidence(
        hcl_report=device.hcl_report(),
        chain=chip.chain,
        crl=cpu.crl(chip, now),
        **device.quote(NONCE)._asdict(),
    )
    checks, claims = azure.verify(evidence, NONCE, simulator().roots, now)
    assert [check for check in checks if not check.passed] == []
    return claims


def before(tpm, command, action, times):
    """Run `action` before the next `times` such commands. The list holds the turns left."""
    left = list(range(times))

    def intercept(code, _):
        if code == command and left:
            left.pop()
            return action()
        return None

    tpm.intercept = intercept
    return left


def error(code):
    return struct.pack(">HII", 0x8001, 10, code)


def test_collected_evidence_verifies_and_shows_the_pcrs(tpm):
    tpm.extend(11, EVENT)
    claims = verified(tpm)
    assert list(claims.registers) == [f"pcr{n}" for n in range(24)]
    assert claims.registers["pcr11"] == hashlib.sha256(bytes(32) + EVENT).hexdigest()
    assert claims.registers["pcr12"] == "00" * 32
    assert False not in [check.passed for check in AzureRules().check(claims)]


def test_report_is_read_anew_and_cut_to_length(tpm):
    device = Vtpm(tpm.device)
    for user_data, left_over in [(b"first" * 20, b""), (b"second", b"of a longer report")]:
        tpm.store((report := report_for(tpm, user_data)) + left_over)
        assert device.hcl_report() == report


def test_report_renewed_between_chunks_is_read_again(tpm):
    renewed, reads = report_for(tpm, b"\1" * 64), []

    def renew(code, _):
        reads.append(code)
        if reads.count(Command.NV_READ) == 2:
            tpm.store(renewed)

    tpm.intercept = renew
    assert Vtpm(tpm.device).hcl_report() == renewed
    assert reads.count(Command.NV_READ_PUBLIC) == 2


def test_report_that_never_matches_its_claims(tpm):
    tpm.store(report_for(tpm).replace(b"secure-boot", b"secure-boat"))
    with pytest.raises(CollectionFailed, match="does not match the claims"):
        Vtpm(tpm.device).hcl_report()


def test_pcr_extended_after_the_quote(tpm):
    left = before(tpm, Command.PCR_READ, lambda: tpm.extend(10, EVENT), times=4)
    assert verified(tpm).registers["pcr10"] != "00" * 32
    assert not left


def test_pcr_that_never_rests(tpm):
    before(tpm, Command.PCR_READ, lambda: tpm.extend(10, EVENT), times=1000)
    with pytest.raises(CollectionFailed, match="PCRs changed during each"):
        Vtpm(tpm.device).quote(NONCE)


@pytest.mark.parametrize("code", [0x908, 0x90A, 0x922], ids=["yielded", "testing", "retry"])
@pytest.mark.parametrize("command", COLLECTING)
def test_busy_tpm_is_asked_again(tpm, command, code):
    left = before(tpm, command, lambda: error(code), times=3)
    assert verified(tpm).nonce == NONCE.hex()
    assert not left


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (error(0x922), "QUOTE of 0x81000003: it stays busy"),
        (error(0x101), "failure mode"),
        (error(0x123), "code 0x123"),
        (error(0), "cut short"),
        (b"\x80", "cut short"),
    ],
)
def test_failures_name_their_cause(tpm, answer, cause):
    before(tpm, Command.QUOTE, lambda: answer, times=1000)
    with pytest.raises(CollectionFailed, match=cause):
        Vtpm(tpm.device).quote(NONCE)


def test_nonce_too_long(tpm):
    with pytest.raises(CollectionFailed, match="nonce is too long"):
        Vtpm(tpm.device).quote(bytes(100))


def test_owner_password(blank):
    assert Vtpm(blank.provision(simulator().cpu).device).is_azure_snp()
    blank.call(0x129, [paravisor.OWNER], paravisor.sized(b"secret"))  # HierarchyChangeAuth
    with pytest.raises(CollectionFailed, match="a password has been set"):
        Vtpm(blank.device).hcl_report()


def test_ordinary_tpm(blank):
    device = Vtpm(blank.device)
    assert not device.is_azure_snp()
    with pytest.raises(CollectionFailed, match="0x01400001: it lacks what Azure's paravisor"):
        device.hcl_report()
    with pytest.raises(CollectionFailed, match="0x81000003: it lacks what Azure's paravisor"):
        device.quote(NONCE)


def test_azure_tdx(tpm):
    device, report = Vtpm(tpm.device), bytearray(report_for(tpm))
    assert device.is_azure_snp()
    report[1224] = 4
    tpm.store(report)
    assert not device.is_azure_snp()
    with pytest.raises(CollectionFailed, match="found one from Intel TDX"):
        device.hcl_report()


def test_no_tpm(tmp_path):
    device = Vtpm(tmp_path / "tpmrm0")
    assert not device.is_azure_snp()
    with pytest.raises(CollectionFailed, match="there is no TPM at"):
        device.hcl_report()


def test_device_that_cannot_be_opened(tmp_path):
    with pytest.raises(CollectionFailed, match=r"cannot use .*: Is a directory"):
        Vtpm(tmp_path).is_azure_snp()


def test_the_simulated_paravisor_shows_what_a_blank_tpm_has_measured(blank):
    machine = Paravisor(simulator(), Vtpm(blank.device), paravisor.ID_KEY)
    blank.extend(11, EVENT)
    evidence, now = machine.cpu_evidence(bytes(64)), datetime.now(UTC)
    checks, claims = appraisal.verify_cpu(evidence, bytes(64), simulator().roots, now)
    assert all(check.passed for check in checks), checks
    assert claims.registers["pcr11"] == hashlib.sha256(bytes(32) + EVENT).hexdigest()
    checks, _ = appraisal.verify_cpu(evidence, b"x" * 64, simulator().roots, now)
    assert list(paravisor.failures(checks)) == ["cpu binding"]
