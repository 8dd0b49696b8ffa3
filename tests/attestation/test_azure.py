"""Azure's evidence: the real vector, and what other guests and hosts could make."""

import base64
import json
import struct
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn.client.auditor import DEFAULT_AZURE
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import quote_nonce
from keyturn_attestation.roots import vendor_roots
from keyturn_attestation.verify import azure, snp, tpm
from keyturn_policies.hardware import AzureRules
from tests.support import azure as paravisor
from tests.support.appliance import simulator
from tests.support.azure import PCRS, damaged, failures, jwk, runtime_claims, signed, tpm_key

JULY = datetime(2026, 7, 1, tzinfo=UTC)
REPORT_DATA = bytes(range(64))
NONCE = quote_nonce(REPORT_DATA)


@pytest.fixture
def file(vectors):
    return (vectors / "tpm/azure-snp-vtpm.json").read_bytes()


@pytest.fixture
def real(vectors, file):
    crl = (vectors / "snp/crl/milan.der").read_bytes()
    return azure.from_trustee(file).model_copy(update={"crl": crl})


@pytest.fixture(scope="module")
def honest():
    return simulated()


def simulated(**options):
    return paravisor.evidence(simulator().cpu, REPORT_DATA, **options)


def verify(evidence, **changes):
    evidence = evidence.model_copy(update=changes)
    return azure.verify(evidence, NONCE, simulator().roots, datetime.now(UTC))


def verify_real(evidence, nonce=b"challenge", **changes):
    return azure.verify(evidence.model_copy(update=changes), nonce, vendor_roots(), JULY)


def refusal(evidence, **changes):
    """The one check that failed, which must leave no claims."""
    checks, claims = verify(evidence, **changes)
    assert claims is None
    [(name, detail)] = failures(checks).items()
    return f"{name}: {detail}"


def modulus(*other):
    return tpm_key(*other).public_key().public_numbers().n


def test_vector(real):
    checks, claims = verify_real(real)
    names = ["report", "certificate", "revocation"]
    names = [*(f"cpu {name}" for name in names), "vtpm key", "vtpm quote", "cpu binding"]
    assert [(check.name, check.passed) for check in checks] == [(name, True) for name in names]
    assert claims.registers == {f"pcr{n}": real.pcrs[n].hex() for n in range(24)}
    assert not failures(DEFAULT_AZURE.check(claims))
    assert azure.snp_report(real.hcl_report) == real.hcl_report[32:1216]


def test_vector_with_another_nonce_or_none(real):
    assert list(failures(verify_real(real, b"challenge\0")[0])) == ["cpu binding"]
    assert [check.name for check in verify_real(real, None)[0] if not check.passed] == [
        "cpu binding"
    ]


def test_real_container_report_is_not_the_paravisors(real, vectors):
    """Azure's containers run their customers' code at VMPL 0, under other ID keys of Microsoft."""
    _, claims = verify_real(real)
    for name in ("genoa-v3", "turin-v5"):
        report = (vectors / "snp" / name / "report.bin").read_bytes()
        guest = claims.model_copy(update={"snp": snp.parse_unverified(report)})
        assert list(failures(AzureRules().check(guest))) == ["paravisor"]


@pytest.mark.parametrize(
    ("guest", "refused"),
    [
        ({}, []),
        ({"id_key": bytes(48)}, ["paravisor"]),
        ({"id_key": b"own" * 16}, ["paravisor"]),
        ({"vmpl": 2}, ["privilege level"]),  # the customer's kernel, below the real paravisor
    ],
)
def test_only_the_paravisor_vouches_for_a_key(guest, refused):
    checks, claims = verify(simulated(**guest))
    assert all(check.passed for check in checks)
    assert list(failures(AzureRules().check(claims))) == refused


def test_paravisor_by_measurement():
    _, claims = verify(simulated(id_key=bytes(48)))
    assert not failures(AzureRules(id_keys=[], paravisors=[claims.snp.measurement]).check(claims))
    assert failures(AzureRules(id_keys=[], paravisors=["ab" * 48]).check(claims))


def test_quote_by_another_key(honest):
    forged = signed(honest.quote, tpm_key("other"))
    assert "vtpm quote: the quote is not signed" in refusal(honest, **forged)
    vouching = simulated(claims=runtime_claims(jwk(modulus("other"))))
    assert not failures(verify(vouching, **forged)[0])
    spliced = honest.hcl_report[:1216] + vouching.hcl_report[1216:]
    assert "vtpm key: the report vouches for other" in refusal(honest, hcl_report=spliced, **forged)


def test_report_from_an_untrusted_chip(honest):
    checks, claims = verify_real(honest, NONCE)
    assert claims is None
    assert [(check.name, check.passed) for check in checks] == [("cpu report", False)]


def test_report_data_must_end_in_zeros():
    def edit(report):
        report[0x8F] = 1

    assert "vouches for other claims" in refusal(simulated(edit=edit))


@pytest.mark.parametrize("hash_type", [1, 2, 3])
@pytest.mark.parametrize("data_version", [1, 2])
def test_hash_types_and_versions(hash_type, data_version):
    checks, _ = verify(simulated(hash_type=hash_type, data_version=data_version))
    assert all(check.passed for check in checks)


def test_size_as_microsoft_documents_it(honest):
    report = honest.hcl_report[:8] + struct.pack("<I", 1184) + honest.hcl_report[12:]
    assert not failures(verify(honest, hcl_report=report)[0])


def test_a_floor_on_the_paravisor(honest):
    claims = verify(honest)[1]
    assert not failures(AzureRules(minimum_guest_svn=10).check(claims))
    assert list(failures(AzureRules(minimum_guest_svn=11).check(claims))) == ["paravisor version"]


def test_padding(honest):
    assert azure.without_padding(honest.hcl_report.ljust(2900, b"\0")) == honest.hcl_report
    assert "unsigned data" in refusal(honest, hcl_report=honest.hcl_report + b"\0")
    assert "larger than" in refusal(honest, hcl_report=honest.hcl_report + bytes(1 << 16))


def test_tdx_report(honest):
    report = honest.hcl_report[:1224] + b"\4" + honest.hcl_report[1225:]
    assert "from SEV-SNP, found one from Intel TDX" in refusal(honest, hcl_report=report)
    with pytest.raises(InvalidEvidence, match="Intel TDX"):
        azure.from_trustee(b'{"td_quote": ""}')


def test_key_is_found_by_name():
    claims = runtime_claims(jwk(modulus("other"), "HCLEkPub"), {"kid": "new"}, jwk(modulus()))
    assert not failures(verify(simulated(claims=claims))[0])


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        (runtime_claims(jwk(2**2048 - 1, "HCLTransferKey")), "named HCLAkPub, found 0"),
        (runtime_claims(jwk(2**2048 - 1), jwk(2**2048 - 1)), "named HCLAkPub, found 2"),
        (runtime_claims(jwk(2**1024 - 1)), "4096 bits, found 1024"),
        (runtime_claims(jwk(2**100_000 - 1)), "4096 bits, found 100000"),
        (runtime_claims(jwk(2**2048 - 1, e="AQ")), "key is malformed"),
        (runtime_claims(jwk(2**2048 - 1, e="!")), "claims are malformed"),
        (runtime_claims(jwk(2**2048 - 2)), "vtpm"),
        (b"[" * 50_000, "claims are malformed"),
        (b"\xff", "claims are malformed"),
    ],
    ids=range(9),
)
def test_unusable_claims(claims, reason):
    assert reason in refusal(simulated(claims=claims))


def test_registers_are_named_by_the_quote():
    _, claims = verify(simulated(pcrs={16: PCRS[4], 23: PCRS[11]}))
    assert claims.registers == {"pcr16": PCRS[4].hex(), "pcr23": PCRS[11].hex()}


def test_other_pcrs(honest):
    first, second, *rest = honest.pcrs
    for pcrs in ([second, first, *rest], [first, bytes(32), *rest], honest.pcrs[:-1], []):
        assert "vtpm quote: expected 24 PCRs" in refusal(honest, pcrs=pcrs)


@pytest.mark.parametrize(
    ("quote", "reason"),
    [
        (paravisor.quote(NONCE, start=b"\xfeTCG\x80\x18"), "expected a TPM's quote"),
        (paravisor.quote(NONCE, start=b"\xffTCG\x80\x14"), "expected a TPM's quote"),
        (paravisor.quote(NONCE, banks=[0x12]), "expected the SHA-256 bank"),
        (paravisor.quote(NONCE, banks=[0x0B, 0x0B]), "found 2 banks"),
        (paravisor.quote(NONCE) + b"\0", "data after its end"),
        (paravisor.quote(NONCE)[:-1], "cut short"),
        (paravisor.quote(NONCE).replace(b"\3\xff\xff\xff", b"\3\xff\xff\x7f"), "expected 23 PCRs"),
    ],
    ids=["outside data", "NV certificate", "SM3", "two banks", "longer", "shorter", "selection"],
)
def test_other_things_that_the_key_signed(honest, quote, reason):
    assert not failures(verify(honest, **signed(paravisor.quote(NONCE)))[0])
    assert reason in refusal(honest, **signed(quote))


@pytest.mark.parametrize(("part", "step"), [("hcl_report", 17), ("quote", 2), ("signature", 16)])
def test_damaged_part(real, part, step):
    assert not failures(verify_real(real)[0])
    for bad in damaged(getattr(real, part), step):
        checks, claims = verify_real(real, **{part: bad})
        assert failures(checks)
        assert claims is None


@pytest.mark.parametrize("at", [*range(0, 32, 4), *range(1216, 1236, 4)])
def test_unsigned_headers_are_checked(honest, at):
    report = bytearray(honest.hcl_report)
    report[at] ^= 0x40
    assert refusal(honest, hcl_report=bytes(report)).startswith("cpu report")


def test_first_form_of_trustees_file(file):
    evidence = azure.from_trustee(file)
    pem = b"-----BEGIN CERTIFICATE-----\n%b-----END CERTIFICATE-----\n"
    quote = {"message": list(evidence.quote), "signature": list(evidence.signature)}
    old = {
        "quote": quote | {"pcrs": [list(pcr) for pcr in evidence.pcrs]},
        "report": list(evidence.hcl_report),
        "vcek": (pem % base64.encodebytes(evidence.chain[0])).decode(),
    }
    assert azure.from_trustee(json.dumps(old).encode()) == evidence
    for bad in (1 << 40, [256], "text"):
        with pytest.raises(InvalidEvidence, match="malformed"):
            azure.from_trustee(json.dumps(old | {"report": bad}).encode())


NAMES = st.sampled_from(["tpm_quote", "quote", "hcl_report", "report", "vcek", "pcrs", "message"])
JSON = st.recursive(
    st.none() | st.integers() | NAMES,
    lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner),
    max_leaves=8,
)


@given(JSON)
def test_any_other_json_is_refused(document):
    with pytest.raises(InvalidEvidence):
        azure.from_trustee(json.dumps(document).encode())


@settings(max_examples=200)
@given(st.binary(max_size=80))
def test_quote_parser_raises_nothing_else(tail):
    with pytest.raises(InvalidEvidence):
        tpm.verify(b"\xffTCG\x80\x18" + tail, bytes(256), [], tpm_key().public_key())
