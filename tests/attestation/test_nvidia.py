"""The GPU verifier on simulated evidence, which can be signed and yet wrong."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.ocsp import OCSPCertStatus, OCSPResponseBuilder, OCSPResponseStatus
from cryptography.x509.oid import ExtendedKeyUsageOID
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from keyturn_attestation.claims import GpuClaims, Roots
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import GpuEvidence
from keyturn_attestation.simulate import gpu, pki
from keyturn_attestation.verify import nvidia, rim, spdm
from keyturn_attestation.verify.spdm import Field

NOW = datetime(2026, 7, 1, tzinfo=UTC)
NONCE = bytes(range(32))
OTHER = b"\xee" * 48
DEVICE, SIGNER = gpu.create(), gpu.create_rim_signer()
HONEST = GpuEvidence(
    report=gpu.report(DEVICE, NONCE),
    chain=DEVICE.chain,
    driver_rim=gpu.driver_rim(SIGNER),
    vbios_rim=gpu.vbios_rim(SIGNER),
    ocsp=gpu.ocsp_answers(DEVICE, SIGNER, NOW),
)
OCSP_SIGNING = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.OCSP_SIGNING])
REVOCATION = {"gpu revocation", "driver revocation", "vbios revocation"}


def verify(nonce=NONCE, at=NOW, device=DEVICE, signer=SIGNER, **parts):
    roots = Roots(frozenset(), frozenset(), device.root, signer.root, simulated=True)
    return nvidia.verify(HONEST.model_copy(update=parts), nonce, roots, at)


def failures(**changes):
    return {check.name: check.detail for check in verify(**changes)[0] if check.passed is False}


def unchecked(**changes):
    return {check.name for check in verify(**changes)[0] if check.passed is None}


def assert_only(name, reason, **changes):
    found = failures(**changes)
    assert found.keys() == {name}
    assert reason in found[name]


def report(**options):
    return gpu.report(DEVICE, NONCE, **options)


def driver_tag(active=None, **options):
    active = {7: [gpu.MEASUREMENTS[7]]} if active is None else active
    return gpu.unsigned_rim(gpu.DRIVER, active, **options)


def test_honest_evidence_passes_every_check():
    checks, claims = verify()
    assert claims == GpuClaims(
        architecture="hopper", driver=gpu.DRIVER, vbios=gpu.VBIOS, plain_links=False
    )
    assert all(check.passed for check in checks)
    assert {check.name for check in checks} == REVOCATION | {
        "gpu report",
        "gpu firmware id",
        "gpu binding",
        "driver rim",
        "vbios rim",
        "gpu measurements",
    }


def test_nonce():
    assert_only("gpu binding", f"expected {'00' * 32}, found {NONCE.hex()}", nonce=bytes(32))
    assert unchecked(nonce=None) == {"gpu binding"}


def test_a_refusal_names_every_failure():
    bad = report(measurements=gpu.MEASUREMENTS | {3: OTHER}, fields={Field.FIRMWARE_ID: OTHER})
    found = failures(report=bad, nonce=bytes(32), driver_rim=None)
    assert found.keys() == {"gpu firmware id", "gpu binding", "driver rim", "gpu measurements"}


def test_another_gpus_report_gives_no_claims():
    forged = gpu.report(gpu.create(), NONCE)
    assert_only("gpu report", "signature does not match", report=forged)
    assert verify(report=forged)[1] is None


def test_a_responders_key_cannot_sign_reports():
    key, issuer = pki.p384(), pki.load_key(DEVICE.issuer_keys[1])
    leaf = pki.certificate("responder", key, "GH100 Provisioner", issuer, False, [OCSP_SIGNING])
    thief = pki.Signer(key=pki.dump_key(key), chain=[leaf, *DEVICE.chain[2:]])
    assert_only("gpu report", "chain of 5", report=gpu.report(thief, NONCE), chain=thief.chain)


def test_an_unknown_architecture():
    device = gpu.create("LS10")
    parts = {"report": gpu.report(device, NONCE), "chain": device.chain}
    assert_only("gpu report", "expected a Hopper or Blackwell", device=device, **parts)


@pytest.mark.parametrize(
    ("fields", "name", "reason"),
    [
        ({Field.FIRMWARE_ID: OTHER}, "gpu firmware id", f"found {OTHER.hex()}"),
        ({Field.FIRMWARE_ID: None}, "gpu firmware id", "found none"),
        ({Field.DRIVER_VERSION: b"580.95/../x\0"}, "gpu report", "driver version"),
        ({Field.DRIVER_VERSION: gpu.VBIOS.encode()}, "gpu report", "driver version"),
        ({Field.DRIVER_VERSION: None}, "gpu report", "driver version"),
        ({Field.VBIOS_VERSION: b"\1"}, "gpu report", "VBIOS version"),
    ],
)
def test_signed_fields(fields, name, reason):
    assert_only(name, reason, report=report(fields=fields))


def test_unknown_fields_and_encrypted_links_pass():
    assert not failures(report=report(fields={99: b"new", Field.FEATURE_FLAG: b"\1\0"}))


def test_an_old_driver_may_lack_the_firmware_id_but_not_give_a_wrong_one():
    def old(value):
        return {
            "report": report(driver="545.00", fields={Field.FIRMWARE_ID: value}),
            "driver_rim": gpu.driver_rim(SIGNER, version="545.00"),
        }

    assert not failures(**old(None))
    assert_only("gpu firmware id", "as in the certificate", **old(OTHER))


def test_a_field_given_twice():
    twice = report(fields={0x7777: b"1.0"}).replace(b"\x77\x77\3\0", b"\3\0\3\0")
    with pytest.raises(InvalidEvidence, match="field 3 twice"):
        spdm.parse_unverified(twice)


@pytest.mark.parametrize("index", [0, 7, 12, 35, 40])
def test_a_measurement_that_differs_or_is_absent(index):
    expected = f"{index}: expected {gpu.MEASUREMENTS[index].hex()}, found"
    changed = gpu.MEASUREMENTS | {index: OTHER}
    assert_only("gpu measurements", f"{expected} eeee", report=report(measurements=changed))
    del changed[index]
    assert_only("gpu measurements", f"{expected} none", report=report(measurements=changed))


def test_only_inactive_measurements_and_a_disabled_decoders_are_exempt():
    def differing(*indexes):
        changed = gpu.MEASUREMENTS | dict.fromkeys(indexes, OTHER)
        return report(measurements=changed, fields={Field.NVDEC0_STATUS: spdm.DISABLED})

    assert not failures(report=differing(35, 63))
    assert_only("gpu measurements", "measurements 34, 36 differ", report=differing(34, 35, 36))


def test_any_alternative_will_do():
    tag = driver_tag({7: [OTHER, gpu.MEASUREMENTS[7]]})
    assert not failures(driver_rim=gpu.sign_rim(SIGNER, tag))


@pytest.mark.parametrize(
    ("tag", "name", "reason"),
    [
        (driver_tag({}), "driver rim", "no active measurement"),
        (driver_tag({7: []}), "driver rim", "wrong size"),
        (driver_tag({7: [b"short"]}), "driver rim", "wrong size"),
        (driver_tag(product="GB100"), "driver rim", "expected a Hopper GPU, found GB100"),
        (driver_tag({1: [gpu.MEASUREMENTS[1]]}), "gpu measurements", "both RIMs claim"),
    ],
)
def test_signed_rims_that_will_not_do(tag, name, reason):
    assert_only(name, reason, driver_rim=gpu.sign_rim(SIGNER, tag))


def test_rims_of_other_versions():
    other = gpu.driver_rim(SIGNER, version="580.95.06")
    assert_only("driver rim", f"expected {gpu.DRIVER}, found 580.95.06", driver_rim=other)
    other = gpu.vbios_rim(SIGNER, version="96.00.9F.00.02")
    assert_only("vbios rim", "found 96.00.9F.00.02", vbios_rim=other)
    assert not failures(vbios_rim=gpu.vbios_rim(SIGNER, version=gpu.VBIOS.lower()))


def test_swapped_rims():
    found = failures(driver_rim=HONEST.vbios_rim, vbios_rim=HONEST.driver_rim)
    assert found.keys() == {"driver rim", "vbios rim"}


def test_rims_from_other_signers():
    stranger = gpu.create_rim_signer()
    assert_only("driver rim", "untrusted root", driver_rim=gpu.driver_rim(stranger))
    borrowed = stranger.model_copy(update={"chain": SIGNER.chain})
    assert_only("driver rim", "signature does not match", driver_rim=gpu.driver_rim(borrowed))


def test_a_responders_key_cannot_sign_rims():
    def signed_by_leaf(*extensions):
        key, issuer = pki.p384(), pki.load_key(SIGNER.issuer_keys[0])
        leaf = pki.certificate("leaf", key, "RIM L3 CA", issuer, False, extensions)
        return gpu.driver_rim(pki.Signer(key=pki.dump_key(key), chain=[leaf, *SIGNER.chain[1:]]))

    assert not failures(driver_rim=signed_by_leaf())
    assert_only("driver rim", "signs OCSP answers", driver_rim=signed_by_leaf(OCSP_SIGNING))


XML = HONEST.driver_rim
DOCTYPE = b'<!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]>'
INCLUDE = b'<include xmlns="http://www.w3.org/2001/XInclude" href="absent.xml"/>'


def inside(extra, before=b"<swid:Payload"):
    return XML.replace(before, extra + before)


@pytest.mark.parametrize(
    ("xml", "reason"),
    [
        (DOCTYPE + XML, "DOCTYPE"),
        ((DOCTYPE + XML).decode().encode("utf-16"), "UTF-8"),
        ((DOCTYPE + XML).decode().encode("utf-16-le") + b">", "UTF-8"),
        ((DOCTYPE + XML).decode().encode("cp037"), "UTF-8"),
        (b'<?xml version="1.0" encoding="UTF-7"?>+ADw-!DOCTYPE x+AD4-' + XML, "instruction"),
        (b'<?xml-stylesheet href="absent.xsl"?>' + XML, "instruction"),
        (inside(b"<!-- unsigned -->"), "comment"),
        (inside(b"&a;"), "well-formed"),
        (inside(INCLUDE), "signature does not match"),
        (inside(b" " * rim.MAX_RIM_BYTES), "larger than 256 KiB"),
        (inside(b"<a>" * 20 + b"</a>" * 20), "nested too deeply"),
        (inside(b"<a>" * 30_000 + b"</a>" * 30_000), "too many"),
        (inside(b"<a " + b" ".join(b'a%d=""' % n for n in range(9000)) + b"/>"), "too many"),
        (XML.replace(b" index", b"\tindex", 1), "white space"),
        (XML + b" ", "nothing around it"),
        (XML + b"<a/>", "well-formed"),
        (inside(b"<ds:Object><a/></ds:Object>", b"</ds:Signature>"), "one signature"),
        (XML.replace(b'URI=""', b'URI="absent.xml"'), "one signature"),
        (b"", "one XML element"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_xml_tricks(xml, reason):
    assert_only("driver rim", reason, driver_rim=xml)


def test_a_declaration_and_final_line_feeds_are_harmless():
    assert not failures(driver_rim=b"<?xml version='1.0' encoding='UTF-8'?>\n" + XML + b"\n\n")


@pytest.mark.parametrize("move_signature", [False, True])
def test_a_signed_rim_wrapped_in_a_forged_one(move_signature):
    forged, genuine = driver_tag({7: [OTHER]}), etree.fromstring(XML)
    forged.append(genuine)
    if move_signature:
        forged.append(genuine.find(f"{rim.DSIG}Signature"))
    lying = report(measurements=gpu.MEASUREMENTS | {7: OTHER})
    assert failures(report=lying, driver_rim=etree.tostring(forged)).keys() == {"driver rim"}


def test_missing_answers_are_unchecked_chain_by_chain():
    assert unchecked(ocsp=[]) == REVOCATION
    assert unchecked(ocsp=HONEST.ocsp[1:]) == {"gpu revocation"}
    assert unchecked(ocsp=HONEST.ocsp[:-1]) == REVOCATION - {"gpu revocation"}


@pytest.mark.parametrize("certificate", range(6))
def test_each_revoked_certificate(certificate):
    revoked = [*DEVICE.chain[1:-1], *SIGNER.chain[:-1]][certificate]
    found = failures(ocsp=gpu.ocsp_answers(DEVICE, SIGNER, NOW, revoked=[revoked]))
    assert found.keys() == (
        {"gpu revocation"} if certificate < 3 else REVOCATION - {"gpu revocation"}
    )
    assert all("found revoked at 2026-07-01" in detail for detail in found.values())


def responder(*extensions, issuer="GH100 Provisioner", issuer_key=DEVICE.issuer_keys[1]):
    key = pki.p384()
    return pki.certificate("other", key, issuer, pki.load_key(issuer_key), False, extensions), key


def answer(issued=NOW, **options):
    return gpu.ocsp_answer(DEVICE, DEVICE.chain[1], issued, **options)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (answer(status=OCSPCertStatus.UNKNOWN), "found unknown"),
        (
            answer(status=OCSPCertStatus.REVOKED, reason=x509.ReasonFlags.certificate_hold),
            "certificateHold",
        ),
        (answer(NOW - timedelta(hours=25)), "has expired"),
        (answer(NOW + timedelta(hours=1)), "not yet valid"),
        (answer(lifetime=None), "does not say when it expires"),
        (answer(responder=responder()), "may not sign OCSP answers"),
        (answer(responder=responder(OCSP_SIGNING, issuer_key=SIGNER.key)), "is not signed by"),
        (  # a GPU must not vouch for itself
            answer(
                responder=responder(
                    OCSP_SIGNING, issuer="GH100 BROM", issuer_key=DEVICE.issuer_keys[0]
                )
            ),
            "is not signed by",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_fails_alone_or_beside_a_good_one(bad, reason):
    assert_only("gpu revocation", reason, ocsp=[bad])
    assert_only("gpu revocation", reason, ocsp=[*HONEST.ocsp, bad])


def test_any_delegate_or_the_issuer_itself_may_answer():
    for signer in responder(OCSP_SIGNING), (DEVICE.chain[2], pki.load_key(DEVICE.issuer_keys[1])):
        assert all(
            check.passed for check in verify(ocsp=[answer(responder=signer), *HONEST.ocsp[1:]])[0]
        )


def test_an_answer_about_another_gpu_does_not_count():
    other = gpu.create()
    answers = [gpu.ocsp_answer(other, other.chain[1], NOW), *HONEST.ocsp[1:]]
    assert unchecked(ocsp=answers) == {"gpu revocation"}


def test_an_error_is_no_answer():
    error = OCSPResponseBuilder.build_unsuccessful(OCSPResponseStatus.TRY_LATER)
    assert "TRY_LATER" in failures(ocsp=[error.public_bytes(Encoding.DER)])["gpu revocation"]


def test_a_remembered_answer_still_expires():
    assert not failures(at=NOW + gpu.OCSP_LIFETIME)
    assert failures(at=NOW + gpu.OCSP_LIFETIME + timedelta(seconds=1)).keys() == REVOCATION


@pytest.mark.parametrize("part", ["report", "driver_rim", "ocsp"])
@settings(max_examples=100)
@given(st.data())
def test_splices_are_refused_without_a_traceback(part, data):
    honest = HONEST.ocsp[0] if part == "ocsp" else getattr(HONEST, part)
    signed = honest.index(b"<ds:Signature") if part == "driver_rim" else len(honest)
    start = data.draw(st.integers(0, signed - 1))
    extra = data.draw(st.binary(max_size=8).map(lambda tail: bytes([honest[start] ^ 0x80]) + tail))
    spliced = honest[:start] + extra + honest[start + data.draw(st.integers(1, 8)) :]
    assert failures(**{part: [spliced, *HONEST.ocsp[1:]] if part == "ocsp" else spliced})
