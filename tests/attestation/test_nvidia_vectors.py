"""The GPU verifier on evidence that real GPUs and NVIDIA signed."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from keyturn_attestation.errors import InvalidEvidence, NotGiven
from keyturn_attestation.evidence import GpuEvidence
from keyturn_attestation.roots import vendor_roots
from keyturn_attestation.verify import nvidia, ocsp, rim, spdm
from keyturn_attestation.verify.certificates import read_certificates

AUGUST = datetime(2025, 8, 21, 12, tzinfo=UTC)  # the device's OCSP answers are fresh
OCTOBER = datetime(2025, 10, 24, 12, tzinfo=UTC)  # those for the RIMs are
DECEMBER = datetime(2025, 12, 1, tzinfo=UTC)
MISSING = "the RIM is missing"


@pytest.fixture
def case(vectors):
    def read(name="h100-550", answers=()):
        files = {path.name: path.read_bytes() for path in (vectors / "nvidia" / name).iterdir()}
        return GpuEvidence(
            report=files["report.bin"],
            chain=read_certificates(files["chain.pem"]),
            driver_rim=files.get("driver-rim.xml"),
            vbios_rim=files.get("vbios-rim.xml"),
            ocsp=[
                path.read_bytes()
                for pattern in answers
                for path in sorted((vectors / "nvidia" / "ocsp").glob(pattern))
            ],
        )

    return read


def verify(evidence, at=AUGUST, roots=None, **parts):
    nonce = evidence.report[4:36]
    return nvidia.verify(evidence.model_copy(update=parts), nonce, roots or vendor_roots(), at)


def failures(*args, **parts):
    checks, _ = verify(*args, **parts)
    return {check.name: check.detail for check in checks if check.passed is False}


def damaged(data, step):
    places = [*range(0, len(data), step), len(data) - 1]
    yield data + b"\0"
    for at in places:
        yield data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    yield from (data[:at] for at in places[::-5])


@pytest.mark.parametrize(
    ("name", "at", "reasons"),
    [
        ("h100-550", AUGUST, {}),
        ("h100-550", datetime(2026, 3, 1, tzinfo=UTC), {"vbios rim": "to 2026-02-22"}),
        (
            "h100-550-other-driver-rim",
            AUGUST,
            {
                "driver rim": "expected 550.90.07, found 550.144.03",
                "gpu measurements": "measurements 7, 22, 31, 39, 40 differ",
            },
        ),
        ("h100-535-no-fwid", datetime(2024, 6, 1, tzinfo=UTC), {"driver rim": MISSING}),
        ("h100-580-trailing-byte", DECEMBER, {"gpu report": "unsigned data"}),
        ("gb100-575", DECEMBER, {"driver rim": MISSING, "vbios rim": MISSING}),
    ],
)
def test_listed_verdicts(case, name, at, reasons):
    found = failures(case(name), at)
    assert found.keys() == reasons.keys()
    assert all(reason in found[check] for check, reason in reasons.items())


@pytest.mark.parametrize(
    ("name", "architecture", "held", "driver_id", "vbios_id"),
    [
        (
            "h100-550",
            "hopper",
            "gpu firmware id",
            "DRIVER_GH100_550.90.07",
            "1010_0200_882_96009F0001",
        ),
        (
            "h100-535-no-fwid",
            "hopper",
            "gpu measurements",
            "DRIVER_GH100_535.86.09",
            "1010_0200_882_96005E0001",
        ),
        (
            "h100-580-trailing-byte",
            "hopper",
            "gpu firmware id",
            "DRIVER_GH100_580.95.05",
            "1010_0200_882_960074001A",
        ),
        (
            "gb100-575",
            "blackwell",
            "gpu firmware id",
            "CC_DRIVER_GB100_575.32",
            "G525_0220_886_970088000F",
        ),
    ],
)
def test_what_each_report_says(case, name, architecture, held, driver_id, vbios_id):
    evidence = case(name)
    report = spdm.cut_to_length(evidence.report + bytes(100))
    checks, claims = verify(evidence, datetime(2024, 6, 1, tzinfo=UTC), report=report)
    assert held in {check.name for check in checks if check.passed}
    assert claims.architecture == architecture
    ids = nvidia.rim_ids(spdm.parse_unverified(report), evidence.chain)
    assert ids == (f"NV_GPU_{driver_id}", f"NV_GPU_VBIOS_{vbios_id}")


@pytest.mark.parametrize(
    ("answers", "at", "outcomes"),
    [
        (["device-*"], AUGUST, [True, None, None]),
        (["*rim-*"], OCTOBER, [None, True, True]),
        (["rim-*", "driver-*"], OCTOBER, [None, True, None]),
        (["*"], AUGUST, [True, False, False]),
        (["*"], OCTOBER, [False, True, True]),
    ],
)
def test_revocation_of_the_gpu_the_driver_and_the_vbios(case, answers, at, outcomes):
    checks, _ = verify(case(answers=answers), at)
    assert [check.passed for check in checks if "revocation" in check.name] == outcomes


def test_an_expired_responder(case):
    found = failures(case(answers=["device-l4.der"]), datetime(2025, 12, 6, tzinfo=UTC))
    assert "Responder L3 GH100 ICA1 Identity' has expired" in found["gpu revocation"]


def test_each_root_is_for_its_own_purpose(case):
    roots = vendor_roots()
    found = failures(case(), roots=replace(roots, nvidia=roots.nvidia_rim))
    assert "untrusted root" in found["gpu report"]
    found = failures(case(), roots=replace(roots, nvidia_rim=roots.nvidia))
    assert found.keys() == {"driver rim", "vbios rim"}


def test_another_gpus_chain(case):
    found = failures(case(), chain=case("h100-535-no-fwid").chain)
    assert "signature does not match" in found["gpu report"]


def test_damaged_reports(case):
    evidence = case()
    for report in damaged(evidence.report, 11):
        assert "gpu report" in failures(evidence, report=report)


@pytest.mark.parametrize("position", range(5))
def test_damaged_certificates(case, position):
    evidence = case()
    for certificate in damaged(evidence.chain[position], 13):
        chain = [*evidence.chain[:position], certificate, *evidence.chain[position + 1 :]]
        assert "gpu report" in failures(evidence, chain=chain)


def test_damaged_rims(case):
    for xml in damaged(case().driver_rim, 97):
        with pytest.raises(InvalidEvidence):
            rim.verify(xml, vendor_roots().nvidia_rim, AUGUST)


def test_a_damaged_answer_is_a_failure_and_not_a_missing_one(case):
    evidence = case(answers=["device-l2.der"])
    needed = ocsp.pairs(evidence.chain, device=True)[-1:]
    assert ocsp.verify(needed, evidence.ocsp, AUGUST)
    for answer in damaged(evidence.ocsp[0], 1):
        with pytest.raises(InvalidEvidence) as refusal:
            ocsp.verify(needed, [answer], AUGUST)
        assert refusal.type is not NotGiven
