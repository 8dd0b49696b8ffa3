import json
import random
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import dcap_qvl
import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import TdxEvidence
from keyturn_attestation.roots import vendor_roots
from keyturn_attestation.verify import event_log, pcs, tdx
from keyturn_policies.hardware import TdxRules
from tests.support.intel import (
    FMSPC,
    LIFETIME,
    PARTS,
    QE_SVN,
    SEPT_VE_DISABLE,
    TDX_SVN,
    Intel,
    Key,
    event,
    log_header,
    sgx_extension,
    sha384,
)

INTEL = Intel()
ROOTS = replace(vendor_roots(), intel=INTEL.root)
NOW = datetime(2027, 1, 10, tzinfo=UTC)
DATA = bytes(range(64))
HONEST = INTEL.evidence(DATA, INTEL.collateral(NOW))


def faults(evidence, report_data=DATA, roots=ROOTS, at=NOW):
    """The failed checks, by name, of the verifier and the default rules."""
    checks, claims = tdx.verify(evidence, report_data, roots, at)
    assert (claims is not None) == checks[0].passed
    assert not any("\n" in check.detail for check in checks)
    checks += TdxRules().check(claims) if claims else []
    return {check.name: check.detail for check in checks if check.passed is False}


def changed(evidence=HONEST, **parts):
    return evidence.model_copy(update=parts)


def with_quote(**changes):
    return changed(quote=INTEL.quote(DATA, **changes))


def with_collateral(issued=NOW, **changes):
    return changed(collateral=INTEL.collateral(issued, **changes))


def library_status(evidence):
    """What dcap-qvl says with none of our checks."""
    collateral = dcap_qvl.QuoteCollateralV3.from_json(evidence.collateral)
    root = INTEL.root_ca.certificate.public_bytes(Encoding.DER)
    now = int(NOW.timestamp())
    return dcap_qvl.verify_with_root_ca(evidence.quote, collateral, root, now).status


def module_svn(svn):
    return bytes([svn]) + TDX_SVN[1:]


def flipped(data, position, mask=1):
    return data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]


def real(vectors, name):
    folder = vectors / "tdx" / name
    log = folder / "ccel.bin"
    return TdxEvidence(
        quote=(folder / "quote.bin").read_bytes(),
        collateral=(folder / "collateral.json").read_text(),
        event_log=log.read_bytes() if log.exists() else None,
    )


def real_faults(evidence, day):
    return faults(evidence, None, vendor_roots(), datetime.fromisoformat(f"{day}T00:00Z"))


@pytest.mark.parametrize(
    ("name", "day", "check", "reason"),
    [
        ("v4-uptodate", "2025-07-01", None, None),
        ("v5-uptodate", "2026-04-01", None, None),
        ("v4-ccel", "2025-11-01", None, None),
        (
            "v4-uptodate",
            "2025-08-01",
            "cpu report",
            "TCB info has expired: expected a time from 2025-06-19T10:16Z to 2025-07-19T10:16Z, "
            "found 2025-08-01T00:00Z",
        ),
        ("v4-debug", "2026-04-01", "cpu report", "the host can debug this TD"),
        (
            "v4-old-tcb",
            "2026-11-01",
            "cpu firmware",
            "expected UpToDate, found OutOfDate "
            "(INTEL-SA-01192, INTEL-SA-01245, INTEL-SA-01312, INTEL-SA-01313)",
        ),
        (
            "v4-no-tcb-level",
            "2025-07-01",
            "cpu report",
            "no TCB level matches: expected at least CPU SVN 2.2.2.2.3.1.0.5, PCE SVN 5 and "
            "TDX SVN 5.0.2, found CPU SVN 2.2.2.2.3.1.0.3,",
        ),
    ],
)
def test_real_quotes_get_their_verdicts(vectors, name, day, check, reason):
    found = real_faults(real(vectors, name), day)
    assert list(found) == ([check] if check else [])
    assert not check or reason in found[check]


def test_a_real_log_and_nonce_hold_with_or_without_padding(vectors):
    padded = real(vectors, "v4-ccel")
    nonce = bytes.fromhex((vectors / "tdx/v4-ccel/nonce.hex").read_text())
    quote, log = tdx.trim(padded.quote), event_log.trim(padded.event_log)
    assert (len(quote), len(log)) == (4935, 18101)
    assert tdx.platform_unverified(padded.quote) == ("00806f050000", "platform")
    for evidence in (padded, changed(padded, quote=quote, event_log=log)):
        checks, _ = tdx.verify(evidence, nonce, vendor_roots(), datetime(2025, 11, 1, tzinfo=UTC))
        assert [check.passed for check in checks] == [True] * 3
        assert checks[-1].detail == "43 events give all four RTMRs"


@pytest.mark.parametrize(
    ("name", "day"), [("v4-uptodate", "2025-07-01"), ("v5-uptodate", "2026-04-01")]
)
def test_no_damage_to_a_real_quote_is_accepted(vectors, name, day):
    evidence, draw = real(vectors, name), random.Random(name)
    quote = tdx.trim(evidence.quote)
    assert not real_faults(changed(evidence, quote=quote), day)
    positions = [*range(8), *draw.sample(range(len(quote)), 150), len(quote) - 1]
    for damaged in [
        *(flipped(quote, position, 1 << draw.randrange(8)) for position in positions),
        *(quote[:position] for position in positions),
        quote + b"\1",
        quote + bytes(70) + b"\xff",
    ]:
        assert list(real_faults(changed(evidence, quote=damaged), day)) == ["cpu report"]


def test_no_damage_to_real_collateral_is_accepted(vectors):
    evidence, draw = real(vectors, "v4-uptodate"), random.Random(0)
    fields = json.loads(evidence.collateral)
    assert not real_faults(changed(evidence, collateral=json.dumps(fields)), "2025-07-01")
    for name, text in fields.items():
        for position in draw.sample(range(len(text) - 1), 12):
            damaged = fields | {name: flipped(text.encode(), position).decode()}
            found = real_faults(changed(evidence, collateral=json.dumps(damaged)), "2025-07-01")
            assert list(found) == ["cpu report"], (name, position)


@pytest.mark.parametrize(("version", "body_type"), [(4, 2), (5, 2), (5, 3), (5, 4)])
def test_every_type_of_body_gives_its_claims(version, body_type):
    checks, claims = tdx.verify(with_quote(version=version, body_type=body_type), DATA, ROOTS, NOW)
    assert {check.name: check.passed for check in checks} == {
        "cpu report": True,
        "cpu binding": True,
        "event log": True,
    }
    assert (claims.version, claims.fmspc, claims.status) == (version, FMSPC, "UpToDate")
    assert (claims.registers, claims.report_data) == (INTEL.registers, DATA.hex())


def test_what_was_not_given_is_unchecked():
    checks, _ = tdx.verify(changed(event_log=None), None, ROOTS, NOW)
    assert [check.passed for check in checks] == [True, None, None]


def test_a_refusal_names_both_the_binding_and_the_log():
    found = faults(changed(event_log=INTEL.event_log + event(2, b"more")), bytes(64))
    assert list(found) == ["cpu binding", "event log"]


def test_only_a_pinned_root_counts():
    assert "an untrusted root" in faults(HONEST, roots=vendor_roots())["cpu report"]
    foreign = changed(collateral=Intel().collateral(NOW))
    assert "an untrusted root" in faults(foreign)["cpu report"]


@pytest.mark.parametrize("authority", ["platform", "processor"])
def test_a_quote_names_its_platform(authority):
    intel = Intel(authority)
    evidence = intel.evidence(DATA)
    assert tdx.platform_unverified(evidence.quote) == (FMSPC, authority)
    assert not faults(evidence, roots=replace(ROOTS, intel=intel.root), at=datetime.now(UTC))


def test_trimming_keeps_the_zero_that_ends_a_quote():
    assert HONEST.quote.endswith(b"\0")
    assert tdx.trim(HONEST.quote + bytes(3000)) == HONEST.quote


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attributes": SEPT_VE_DISABLE | 1}, "debug this TD: expected attributes with bit 0"),
        *(({"attributes": SEPT_VE_DISABLE | 1 << bit}, "profile this TD") for bit in (4, 5, 6)),
        ({"attributes": SEPT_VE_DISABLE | 1 << 29}, "migrate this TD"),
        ({"attributes": SEPT_VE_DISABLE | 1 << 17}, "change this TD's service TDs"),
        ({"attributes": SEPT_VE_DISABLE | 1 << 40}, "unknown features"),
        ({"attributes": 0}, "bit 28 set, found 0x0"),
        ({"version": 5, "body_type": 3, "service_tds": b"\1" * 48}, "expected none, found 0101"),
        ({"version": 5, "body_type": 4, "service_tds": b"\1" * 48}, "expected none, found 0101"),
        ({"version": 5, "body_type": 3, "current_tdx_svn": module_svn(4)}, "Intel has revoked"),
        ({"version": 3}, "version 4 or 5, found TEE type 0x81 and version 3"),
        ({"vendor": bytes(16)}, "QE vendor"),
        ({"module_signer": b"\1" * 48}, "TDX module MRSIGNER mismatch: expected 0000"),
        ({"module_attributes": 1}, "SEAMATTRIBUTES"),
        ({"tdx_svn": module_svn(4)}, "Intel has revoked"),
        ({"tdx_svn": module_svn(3)}, "TDX module ISVSVN 3 is below"),
        ({"tdx_svn": bytes([6, 2, 3])}, "TDX_02"),
        ({"tdx_svn": bytes([6, 1, 2])}, "no TCB level matches"),
        ({"qe_svn": QE_SVN - 2}, "Intel has revoked"),
        ({"qe_svn": QE_SVN - 3}, "QE ISVSVN 1 is below"),
        ({"qe_signer": bytes(32)}, "QE MRSIGNER mismatch"),
        ({"qe_attributes": 0x13}, "QE report validation failed: Debug mode is enabled"),
        ({"pck": INTEL.tcb_signer}, "expected a PCK certificate"),
        ({"pck": Key("SGX PCK Certificate", INTEL.pck_ca)}, "PCK certificate is malformed"),
    ],
)
def test_a_well_signed_quote_is_refused_for_its_cause(changes, reason):
    assert not faults(with_quote())
    assert reason in faults(with_quote(**changes))["cpu report"]


def test_a_td_may_use_its_own_counters_and_protection_keys():
    assert not faults(with_quote(attributes=SEPT_VE_DISABLE | 1 << 63 | 1 << 30))


@pytest.mark.parametrize(
    ("evidence", "status"),
    [
        (with_collateral(status="SWHardeningNeeded"), "SWHardeningNeeded"),
        (with_quote(qe_svn=QE_SVN - 1), "OutOfDate"),
        (with_quote(tdx_svn=module_svn(5)), "OutOfDate"),
        (with_quote(version=5, body_type=3, tdx_svn=module_svn(5)), "TDRelaunchAdvised"),
    ],
)
def test_the_policy_judges_the_worst_status(evidence, status):
    assert faults(evidence) == {
        "cpu firmware": f"expected UpToDate, found {status} (INTEL-SA-00000)"
    }


def test_an_sgx_quote_is_refused():
    sgx = HONEST.quote[:4] + bytes(4) + HONEST.quote[8:]
    assert "found TEE type 0x0" in faults(changed(quote=sgx))["cpu report"]
    body = flipped(INTEL.quote(DATA, version=5), 48, 2 ^ 1)
    assert "expected a TD's body" in faults(changed(quote=body))["cpu report"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"revoked": [INTEL.pck]}, "PCK Certificate' was revoked at 2027-01-10"),
        ({"revoked": [INTEL.pck_ca]}, "Platform CA' was revoked"),
        ({"revoked": [INTEL.tcb_signer]}, "TCB Signing' was revoked"),
        ({"status": "Revoked"}, "Intel has revoked"),
        ({"tcb_info": {"id": "SGX"}}, "expected TCB info for TDX, found SGX"),
        ({"tcb_info": {"fmspc": "B0C06F000000"}}, f"FMSPC {FMSPC}, found b0c06f000000"),
        ({"tcb_info": {"tcbLevels": []}}, "TCB info is malformed"),
        ({"qe_identity": {"id": "QE"}}, "TD_QE, found QE"),
        ({"tcb_info_signature": "00" * 64}, "TCB info is not signed"),
        ({"qe_identity_signature": ""}, "QE identity is not signed"),
        ({"pck_crl": Intel().pck_ca.crl(NOW).hex()}, "CRL is not signed"),
        ({"pck_crl": INTEL.root_ca.crl(NOW).hex()}, "CRL is not signed"),
        ({"root_ca_crl": Intel().root_ca.crl(NOW).hex()}, "CRL is not signed"),
        ({"root_ca_crl": ""}, "Root CA' is malformed"),
    ],
)
def test_collateral_is_refused_for_its_cause(changes, reason):
    assert not faults(with_collateral(revoked=[INTEL.attestation_key]))
    assert reason in faults(with_collateral(**changes))["cpu report"]


@pytest.mark.parametrize("part", PARTS)
def test_each_part_of_the_collateral_must_be_current(part):
    def issued(time):
        return faults(with_collateral(dict.fromkeys(PARTS, NOW) | {part: time}))

    assert not issued(NOW - LIFETIME + timedelta(seconds=1))
    assert not issued(NOW + timedelta(minutes=4))
    assert "has expired" in issued(NOW - LIFETIME - timedelta(seconds=1))["cpu report"]
    assert "is not yet valid" in issued(NOW + timedelta(minutes=6))["cpu report"]


@pytest.mark.parametrize("year", [1, 1969, 9999])
def test_any_time_gets_an_answer(year):
    assert "expected a time" in faults(HONEST, at=datetime(year, 1, 1, tzinfo=UTC))["cpu report"]


OTHER_PCK = Key("SGX PCK Certificate", INTEL.pck_ca, extensions=[sgx_extension()])
FALSE_SIGNER = Key("SGX TCB Signing", INTEL.pck_ca)
QE_REPORT_TYPE = 48 + 584 + 4 + 128


@pytest.mark.parametrize(
    ("evidence", "reason"),
    [
        (with_collateral(signer=INTEL.pck), "expected the root's TCB signing key"),
        (with_collateral(signer=FALSE_SIGNER), "expected the root's TCB signing key"),
        (
            with_collateral(
                signer=INTEL.pck,
                **dict.fromkeys(
                    ["tcb_info_issuer_chain", "qe_identity_issuer_chain"],
                    INTEL.pck.chain.replace("CERTIFICATE", "HIDDEN", 4).replace(
                        INTEL.root_ca.chain, INTEL.tcb_signer.chain
                    ),
                ),
            ),
            "unsigned data among its certificates",
        ),
        (with_collateral(tcb_info={"pceId": "0100"}), "PCE id 0000, found 0100"),
        (with_collateral(tcb_info={"tcbType": 1}), "TCB type 0, found 1"),
        (with_collateral(pck_crl_issuer_chain=INTEL.tcb_signer.chain), "expected the CRL of"),
        (with_collateral(pck_crl=INTEL.pck_ca.crl(NOW + LIFETIME).hex()), "not yet valid"),
        (
            changed(
                with_collateral(pck_certificate_chain=OTHER_PCK.chain),
                quote=INTEL.quote(DATA, pck=OTHER_PCK, chain=INTEL.pck.chain),
            ),
            "Signature is invalid for qe_report",
        ),
        (changed(quote=HONEST.quote + b"\0\1"), "unsigned data after its end"),
        (changed(quote=flipped(HONEST.quote, QE_REPORT_TYPE)), "data type 6, found 7"),
        (with_quote(slack=(b"\0", b"")), "unsigned data after its certification data"),
        (with_quote(slack=(b"", b"\0")), "unsigned data after its certification data"),
        (with_quote(chain=INTEL.pck.chain + "note"), "unsigned data among its certificates"),
        (with_quote(chain=INTEL.pck.chain + INTEL.root_ca.chain), "expected a PCK certificate"),
    ],
)
def test_what_the_library_alone_accepts_is_refused(evidence, reason):
    assert library_status(evidence) == "UpToDate"
    assert reason in faults(evidence)["cpu report"]


def test_collateral_that_was_fetched_for_another_chip_serves():
    assert not faults(with_collateral(pck_certificate_chain=OTHER_PCK.chain))


@pytest.mark.parametrize("chain", [INTEL.pck.chain.strip(), INTEL.pck.chain.replace("\n", "\r\n")])
def test_a_chain_may_end_its_lines_in_other_ways(chain):
    assert not faults(with_quote(chain=chain))


@pytest.mark.parametrize(
    ("part", "filler", "limit"),
    [
        ("quote", b"\0", tdx.MAX_QUOTE_BYTES),
        ("collateral", " ", pcs.MAX_COLLATERAL_BYTES),
        ("event_log", b"\xff", event_log.MAX_LOG_BYTES),
    ],
)
def test_sizes_are_limited(part, filler, limit):
    full = getattr(HONEST, part).ljust(limit, filler)
    assert not faults(changed(**{part: full}))
    [fault] = faults(changed(**{part: full + filler})).values()
    assert "is larger than" in fault


@pytest.mark.parametrize("text", ["", "{}", "[" * 100_000, "\ud800"], ids=range(4))
def test_collateral_must_be_collateral(text):
    assert faults(changed(collateral=text)) == {"cpu report": "Intel's collateral is malformed"}


@pytest.mark.parametrize("index", [1, 2, 3, 4])
def test_the_log_must_give_each_register(index):
    name = f"rtmr{index - 1}"
    quoted = INTEL.registers[name]
    replayed = sha384(bytes.fromhex(quoted) + sha384(b"more")).hex()
    assert faults(changed(event_log=INTEL.event_log + event(index, b"more"))) == {
        "event log": f"{name}: expected {quoted} as in the quote, found {replayed}"
    }


@pytest.mark.parametrize("filler", [b"", b"\xff", b"\xff" * 999, bytes(999)], ids=range(4))
def test_filler_is_trimmed_but_not_an_event_that_looks_like_it(filler):
    assert event_log.trim(INTEL.event_log + filler) == INTEL.event_log
    assert not faults(changed(event_log=INTEL.event_log + filler))


def test_other_digests_and_unmeasured_events_are_passed_over():
    events = INTEL.event_log.removeprefix(log_header())
    note = event(0, b"note", kind=3, digests=[(0x0B, bytes(32)), (0x0C, bytes(48))])
    assert not faults(changed(event_log=log_header([(0x0B, 32), (0x0C, 48)]) + note + events))


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (b"", "cut short"),
        (INTEL.event_log[:-1], "cut short"),
        (INTEL.event_log + b"\1", "cut short"),
        (INTEL.event_log + b"\xff" * 99 + event(1, b"hidden"), "stray digest"),
        (flipped(INTEL.event_log, 32), "does not start with a TCG header"),
        (log_header([(0x0C, 47)]), "does not use SHA-384"),
        (log_header([(0x0C, 48)] * 9), "at most 8 hash algorithms"),
        (log_header() + event(0, b"x"), "found one for 0"),
        (log_header() + event(5, b"x"), "found one for 5"),
        (log_header() + event(1, b"x", digests=[]), "no SHA-384 digest"),
        (log_header() + event(1, b"x", digests=[(0x0C, bytes(48))] * 2), "stray digest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_log_is_refused(log, reason):
    assert reason in faults(changed(event_log=log))["event log"]


def splices(data):
    def splice(position, removed, inserted):
        return data[:position] + inserted + data[position + removed :]

    return st.builds(splice, st.integers(0, len(data)), st.integers(0, 8), st.binary(max_size=8))


@settings(max_examples=200)
@given(splices(HONEST.quote))
def test_a_spliced_quote_is_refused_or_says_the_same(quote):
    _, claims = tdx.verify(changed(quote=quote), DATA, ROOTS, NOW)
    assert claims is None or claims == tdx.verify(HONEST, DATA, ROOTS, NOW)[1]
    with suppress(InvalidEvidence):
        assert len(tdx.platform_unverified(quote)[0]) == len(FMSPC)


@settings(max_examples=200)
@given(splices(INTEL.event_log))
def test_a_spliced_log_is_refused_or_loses_only_filler(area):
    with suppress(InvalidEvidence):
        log = event_log.trim(area)
        assert not area.removeprefix(log).strip(event_log.FILLER)
