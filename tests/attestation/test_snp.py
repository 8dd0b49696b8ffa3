"""SEV-SNP reports and AMD's rules, on real reports and on a simulated chip."""

import struct
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn_attestation.evidence import SnpEvidence
from keyturn_attestation.roots import amd_authorities, vendor_roots
from keyturn_attestation.simulate import cpu, pki
from keyturn_attestation.verify import snp
from keyturn_attestation.verify.certificates import load
from keyturn_policies.hardware import SnpRules, TcbFloor
from tests.support.appliance import simulator
from tests.support.azure import damaged, failures

JULY = datetime(2026, 7, 1, tzinfo=UTC)
VLEK_VALID = datetime(2025, 6, 1, tzinfo=UTC)
REPORT_DATA = bytes(range(64))
COMPONENTS = ["bootloader", "tee", "snp", "microcode"]
TURIN_TCB = {"fmc": 1, "bootloader": 1, "tee": 1, "snp": 4, "microcode": 81}


@pytest.fixture
def real(vectors):
    def read(name, crl=False):
        folder = vectors / "snp" / name
        return SnpEvidence(
            report=(folder / "report.bin").read_bytes(),
            chain=snp.complete_chain([next(folder.glob("*.der")).read_bytes()], amd_authorities()),
            crl=(vectors / "snp/crl/milan.der").read_bytes() if crl else None,
        )

    return read


def verify_real(evidence, at=JULY):
    return snp.verify(evidence, None, vendor_roots(), at)


def refusals(evidence, at=JULY, **rules):
    checks, claims = verify_real(evidence, at)
    return failures(checks + (SnpRules(alias_check=False, **rules).check(claims) if claims else []))


def simulated(changes=(), chip=None, **parts):
    """Verify a report that the chip signed with these bytes at these offsets."""
    chip = chip or simulator().cpu
    report = cpu.unsigned_report(chip, REPORT_DATA)
    for offset, value in dict(changes).items():
        report[offset : offset + len(value)] = value
    honest = {"report": cpu.sign_report(chip, report), "chain": chip.chain}
    return snp.verify(SnpEvidence(**honest | parts), REPORT_DATA, simulator().roots, JULY)


def reissued(changes):
    """The simulated chip, certified with other extensions. None leaves one out."""
    chip, names = simulator().cpu, {oid: name for name, oid in snp.EXTENSIONS.items()}
    old = {
        names.get(each.oid): each.value.public_bytes() for each in load(chip.chain[0]).extensions
    }
    extensions = [
        x509.UnrecognizedExtension(snp.EXTENSIONS[name], value)
        for name, value in (old | changes).items()
        if name and value
    ]
    key, ask = pki.load_key(chip.key), pki.load_key(chip.issuer_keys[0])
    leaf = pki.certificate("SEV-VCEK", key, "SEV-Genoa", ask, False, extensions)
    return chip.model_copy(update={"chain": [leaf, *chip.chain[1:]]})


def floor(**levels):
    return {"genoa": TcbFloor(**cpu.TCB | levels)}


@pytest.mark.parametrize(
    ("name", "product", "version", "tcb"),
    [
        ("genoa-v3", "genoa", 3, dict(zip(COMPONENTS, [10, 0, 23, 84], strict=True))),
        ("milan-v2", "milan", 2, dict(zip(COMPONENTS, [3, 0, 8, 115], strict=True))),
        ("turin-v5", "turin", 5, TURIN_TCB),
    ],
)
def test_good_vectors(real, name, product, version, tcb):
    evidence = real(name)
    _, claims = verify_real(evidence)
    assert (claims.product, claims.version, claims.tcb["reported"]) == (product, version, tcb)
    assert claims.measurement == evidence.report[0x90:0xC0].hex()
    assert not refusals(evidence, minimum_tcb={product: TcbFloor(**tcb)})


def test_debug_vector(real):
    assert refusals(real("milan-v2-debug")) == {"debugging": "expected off, found allowed"}


def test_vlek_vector(real):
    evidence, allowed = real("milan-v3-vlek"), {"vmpl": 1, "signers": ["vlek"]}
    assert refusals(evidence, VLEK_VALID) == {
        "privilege level": "expected VMPL 0, found VMPL 1",
        "signing key": "expected vcek, found vlek",
    }
    assert not refusals(evidence, VLEK_VALID, **allowed)
    assert "has expired" in refusals(evidence, JULY, **allowed)["cpu report"]


def test_real_tcbs_that_differ(real):
    _, claims = verify_real(real("milan-v3-vlek"), VLEK_VALID)
    microcode = {kind: levels["microcode"] for kind, levels in claims.tcb.items()}
    assert microcode == {"current": 220, "reported": 217, "committed": 219, "launch": 219}


def test_another_chips_certificate(real):
    evidence = real("milan-v2").model_copy(update={"chain": real("milan-v2-debug").chain})
    assert "signature does not match" in refusals(evidence)["cpu report"]


def test_simulated_chip_is_not_amds():
    chip = simulator().cpu
    report = cpu.sign_report(chip, cpu.unsigned_report(chip, REPORT_DATA))
    assert not failures(simulated(report=report)[0])
    assert "untrusted root" in refusals(SnpEvidence(report=report, chain=chip.chain))["cpu report"]


def test_other_report_data():
    checks, _ = simulated({0x8F: b"\0"})
    assert list(failures(checks)) == ["cpu binding"]


@pytest.mark.parametrize("version", range(8))
def test_report_versions(version):
    checks, claims = simulated({0: bytes([version])})
    assert (claims is not None) == (not failures(checks)) == (2 <= version <= 5)


@pytest.mark.parametrize("changes", [{0x34: b"\2"}, {0x48: bytes([2 << 2])}, {0x48: b"\x1c"}])
def test_other_algorithm_or_signing_key(changes):
    assert "not signed by a VCEK or VLEK" in failures(simulated(changes)[0])["cpu report"]


def test_real_crl(real):
    def revocation(evidence, at=JULY):
        return next(check for check in verify_real(evidence, at)[0] if "revocation" in check.name)

    milan = real("milan-v2", crl=True)
    assert revocation(milan).passed
    assert revocation(real("milan-v2")).passed is None
    assert "has expired" in refusals(milan, JULY + timedelta(days=40))["cpu revocation"]
    assert "not yet valid" in refusals(milan, JULY - timedelta(days=10))["cpu revocation"]
    assert "not signed by 'ARK-Genoa'" in refusals(real("genoa-v3", crl=True))["cpu revocation"]


def test_signature_that_claims_unused_bits(real):
    evidence = real("milan-v2", crl=True)
    vcek, ask, ark = evidence.chain
    crl, ask = (der[:-513] + b"\1" + der[-512:] for der in (evidence.crl, ask))
    assert not refusals(evidence)
    assert "cpu revocation" in refusals(evidence.model_copy(update={"crl": crl}))
    assert "cpu report" in refusals(evidence.model_copy(update={"chain": [vcek, ask, ark]}))


def test_revoked_ask():
    chip = simulator().cpu
    serial = load(chip.chain[1]).serial_number
    checks, _ = simulated(crl=cpu.crl(chip, JULY, [serial ^ 1]))
    assert all(check.passed for check in checks)
    checks, _ = simulated(crl=cpu.crl(chip, JULY, [serial ^ 1, serial]))
    assert "SEV-Genoa' was revoked" in failures(checks)["cpu revocation"]


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({0x180: b"\x63"}, "bootloader: expected 99"),
        ({0x181: b"\x63"}, "tee: expected 99"),
        ({0x186: b"\x63"}, "snp: expected 99"),
        ({0x187: b"\x63"}, "microcode: expected 99"),
        ({0x1D8: bytes(8)}, "chip id: expected"),
        ({0x189: b"\1"}, "product: expected milan"),
        ({0x48: b"\4"}, "key: expected vlek"),
    ],
)
def test_report_that_claims_more_than_its_certificate(changes, difference):
    assert failures(simulated(changes)[0])["cpu certificate"].startswith(difference)


@pytest.mark.parametrize("name", [*COMPONENTS, "chip id"])
def test_certificate_without_an_extension(name):
    assert not failures(simulated(chip=reissued({}))[0])
    checks, _ = simulated(chip=reissued({name: None}))
    assert failures(checks)["cpu certificate"].startswith(name)


def test_chip_id_in_an_octet_string():
    chip_id = bytes.fromhex(simulated()[1].chip_id)
    assert not failures(simulated(chip=reissued({"chip id": b"\4\x40" + chip_id}))[0])


def test_vlek_cannot_pass_for_a_vcek():
    chip = reissued({"chip id": None, "cloud provider": b"\x16\5cloud"})
    assert not failures(simulated({0x1A0: bytes(64), 0x48: b"\4"}, chip)[0])
    checks, _ = simulated({0x1A0: bytes(64)}, chip)
    assert failures(checks)["cpu certificate"].startswith("key: expected vcek")


def test_siena_and_bergamo_count_as_genoa():
    checks, claims = simulated({0x189: b"\xa0"})
    assert (failures(checks), claims.product) == ({}, "genoa")


@pytest.mark.parametrize(
    ("kind", "start"),
    [("current", 0x38), ("reported", 0x180), ("committed", 0x1E0), ("launch", 0x1F0)],
)
@pytest.mark.parametrize(("component", "byte"), list(zip(COMPONENTS, [0, 1, 6, 7], strict=True)))
def test_floor_on_every_component(kind, start, component, byte):
    rules = SnpRules(minimum_tcb=floor(**dict.fromkeys(COMPONENTS, 9)))
    others = {tcb + at: b"\xff" for tcb in snp.TCBS.values() for at in range(8)}
    assert not failures(rules.check(simulated(others | {start + byte: b"\x09"})[1]))
    assert failures(rules.check(simulated(others | {start + byte: b"\x08"})[1])) == {
        "cpu firmware": f"{kind} {component}: expected 9 or more, found 8"
    }


@pytest.mark.parametrize(("component", "level"), TURIN_TCB.items())
def test_floor_on_turin(real, component, level):
    higher = {"turin": TcbFloor(**TURIN_TCB | {component: level + 1})}
    detail = refusals(real("turin-v5"), minimum_tcb=higher)["cpu firmware"]
    assert detail.count(f" {component}: expected {level + 1} or more, found {level}") == 4


def test_product_without_a_floor(real):
    assert refusals(real("milan-v2"), minimum_tcb=floor()) == {
        "cpu firmware": "expected genoa, found milan"
    }


@pytest.mark.parametrize(
    ("version", "launch", "current", "lacking"),
    [
        (5, 0b111, 0b110, []),
        (5, 0b1010, 0b110, ["launch"]),
        (5, 0b110, 0b100, ["current"]),
        (4, 0b110, 0b110, ["launch", "current"]),  # these bytes are still reserved
    ],
)
def test_mitigation_vectors(version, launch, current, lacking):
    _, claims = simulated({0: bytes([version]), 0x1F8: struct.pack("<QQ", launch, current)})
    detail = failures(SnpRules(minimum_tcb=floor(mitigations=0b110)).check(claims))
    assert [kind for kind in ("launch", "current") if f"{kind} mit" in str(detail)] == lacking


@pytest.mark.parametrize(("name", "size"), [("genoa-v3", 64), ("turin-v5", 8)])
def test_chip_ids(real, name, size):
    evidence, other = real(name), "ab" * size
    assert not refusals(evidence, chip_ids=[other, evidence.report[0x1A0:][:size].hex()])
    assert list(refusals(evidence, chip_ids=[other])) == ["chip"]


def test_masked_chip_id_verifies_but_matches_no_pin():
    rules = SnpRules(chip_ids=[simulated()[1].chip_id])
    checks, claims = simulated({0x1A0: bytes(64)})
    assert not failures(checks)
    assert list(failures(rules.check(claims))) == ["chip"]


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({}, []),
        ({0x0A: b"\x0b"}, ["debugging"]),
        ({0x0A: b"\x07"}, ["migration agent"]),
        ({0x30: b"\2"}, ["privilege level"]),
        ({0x40: b"\xdf"}, ["alias check"]),
    ],
)
def test_guest_and_platform_rules(changes, refused):
    assert list(failures(SnpRules().check(simulated(changes)[1]))) == refused


@pytest.mark.parametrize("part", ["report", "crl"])
def test_damaged_part(real, part):
    evidence = real("milan-v2", crl=True)
    assert not refusals(evidence)
    for bad in damaged(getattr(evidence, part), step=11):
        assert refusals(evidence.model_copy(update={part: bad}))


@pytest.mark.parametrize("position", range(3))
def test_damaged_certificate(real, position):
    evidence = real("genoa-v3")
    for bad in damaged(evidence.chain[position], step=11):
        chain = [*evidence.chain[:position], bad, *evidence.chain[position + 1 :]]
        assert list(refusals(evidence.model_copy(update={"chain": chain}))) == ["cpu report"]


@settings(max_examples=60)
@given(st.dictionaries(st.integers(0, 0x29F), st.binary(min_size=1, max_size=1), max_size=30))
def test_whatever_a_chip_signs_gets_a_verdict(changes):
    checks, claims = simulated(changes)
    assert (claims is None) == ("cpu report" in failures(checks))
