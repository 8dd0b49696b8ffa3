"""The verifiers on evidence that real AMD and NVIDIA hardware signed."""

import re
import ssl
from datetime import UTC, datetime

import pytest

from keyturn_attestation import nvidia, snp
from keyturn_attestation.certificates import vendor_roots
from keyturn_attestation.errors import InvalidEvidence

NOW = datetime(2025, 12, 1, tzinfo=UTC)
LATER = datetime(2026, 7, 1, tzinfo=UTC)


def der_chain(*pem_files):
    text = "".join(path.read_text() for path in pem_files)
    blocks = re.findall("-----BEGIN.*?END CERTIFICATE-----", text, re.DOTALL)
    return [ssl.PEM_cert_to_DER_cert(block) for block in blocks]


def snp_case(vectors, name):
    folder, roots = vectors / "snp" / name, vectors / "snp" / "roots" / name.split("-")[0]
    leaf, issuer = ("vlek.der", "asvk.pem") if "vlek" in name else ("vcek.der", "ask.pem")
    report = (folder / "report.bin").read_bytes()
    return {
        "report": report,
        "chain": [(folder / leaf).read_bytes(), *der_chain(roots / issuer, roots / "ark.pem")],
        "report_data": report[0x50:0x90],
        "roots": vendor_roots().amd,
        "at": NOW if "vlek" in name else LATER,
    }


def gpu_case(vectors, name):
    folder = vectors / "nvidia" / name
    return {
        "report": (folder / "report.bin").read_bytes(),
        "chain": der_chain(folder / "chain.pem"),
        "nonce": bytes.fromhex((folder / "nonce.hex").read_text()),
        "roots": vendor_roots().nvidia,
        "at": NOW,
    }


@pytest.mark.parametrize(
    ("name", "debug", "vmpl"),
    [
        ("genoa-v3", False, 0),
        ("turin-v5", False, 0),
        ("milan-v2", False, 0),
        ("milan-v2-debug", True, 0),
        ("milan-v3-vlek", False, 1),
    ],
)
def test_real_snp_reports(vectors, name, debug, vmpl):
    case = snp_case(vectors, name)
    claims = snp.verify(**case)
    assert (claims.debug, claims.vmpl) == (debug, vmpl)
    assert claims.measurement == case["report"][0x90:0xC0].hex()


@pytest.mark.parametrize(
    ("name", "driver"),
    [("h100-550", "550.90.07"), ("h100-535-no-fwid", "535.86.09"), ("gb100-575", "575.32")],
)
def test_real_gpu_reports(vectors, name, driver):
    assert nvidia.verify(**gpu_case(vectors, name)).driver == driver


def test_vbios_version(vectors):
    assert nvidia.verify(**gpu_case(vectors, "h100-550")).vbios == "96.00.9F.00.01"


def test_trailing_byte_is_refused_and_the_rest_holds(vectors):
    case = gpu_case(vectors, "h100-580-trailing-byte")
    with pytest.raises(InvalidEvidence, match="unsigned data"):
        nvidia.verify(**case)
    assert nvidia.verify(**case | {"report": case["report"][:-1]}).driver == "580.95.05"


def test_expired_certificate(vectors):
    with pytest.raises(InvalidEvidence, match="to 2025-12-10, not on 2026-07-01"):
        snp.verify(**snp_case(vectors, "milan-v3-vlek") | {"at": LATER})


@pytest.fixture(params=["snp", "nvidia"])
def verifier(request, vectors):
    """A verifier and arguments that it accepts."""
    if request.param == "snp":
        return snp.verify, snp_case(vectors, "genoa-v3")
    return nvidia.verify, gpu_case(vectors, "h100-550")


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def test_changed_cut_and_extended_reports(verifier):
    verify, case = verifier
    report = case["report"]
    places = [*range(64), *range(64, len(report), 7), len(report) - 1]
    for bad in [
        report + b"\0",
        *(flipped(report, i) for i in places),
        *(report[:i] for i in places),
    ]:
        with pytest.raises(InvalidEvidence):
            verify(**case | {"report": bad})


def test_changed_certificates(verifier):
    verify, case = verifier
    for position, certificate in enumerate(case["chain"]):
        signed = int.from_bytes(certificate[6:8]) + 8  # where the DER of the signed part ends
        for index in [*range(0, signed, 11), len(certificate) - 1]:
            chain = list(case["chain"])
            chain[position] = flipped(certificate, index)
            with pytest.raises(InvalidEvidence):
                verify(**case | {"chain": chain})


def test_other_nonce(verifier):
    verify, case = verifier
    name = "nonce" if "nonce" in case else "report_data"
    with pytest.raises(InvalidEvidence, match="another challenge"):
        verify(**case | {name: flipped(case[name], 31)})


def test_other_vendors_roots(verifier):
    verify, case = verifier
    others = (vendor_roots().amd | vendor_roots().nvidia) - case["roots"]
    with pytest.raises(InvalidEvidence, match="untrusted root"):
        verify(**case | {"roots": others})


def test_another_chips_certificate(vectors):
    chain = snp_case(vectors, "milan-v2-debug")["chain"]
    with pytest.raises(InvalidEvidence, match="signature does not match"):
        snp.verify(**snp_case(vectors, "milan-v2") | {"chain": chain})
