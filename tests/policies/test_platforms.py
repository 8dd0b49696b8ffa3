"""Whole evidence of each platform under a tenant's policy, with the roots passed off as real."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pytest

from keyturn.client import verification
from keyturn.errors import InputError
from keyturn_attestation.claims import Manifest
from keyturn_attestation.simulate import cpu, release
from keyturn_attestation.simulate.pki import dump_key, p384
from keyturn_attestation.verify import snp
from tests.support import azure
from tests.support.appliance import simulator
from tests.support.impostor import MODEL, OPERATOR, evidence, hardware_with
from tests.support.intel import Intel

INTEL, KEY = Intel(), dump_key(p384())
FLOOR = "minimum_tcb.genoa = {" + ", ".join(f"{k} = {v}" for k, v in cpu.TCB.items()) + "}\n"
CPUS = {
    "snp": lambda data: simulator().cpu_evidence(data),
    "tdx": INTEL.evidence,
    "azure": lambda data: azure.evidence(simulator().cpu, data),
}
IMAGES = {
    "snp": {"measurement": cpu.MEASUREMENT.hex()},
    "tdx": INTEL.registers,
    "azure": azure.IMAGE,
}
TABLES = {
    "snp": f"[snp]\naccept_host_acpi = true\n{FLOOR}",
    "tdx": "[tdx]\nminimum_evaluation = 1\n",
    "azure": f"[azure]\naccept_guest_state = true\nminimum_guest_svn = 10\n{FLOOR}",
}
each_platform = pytest.mark.parametrize("platform", CPUS)


def pinning(image):
    return "[[images]]\n" + "".join(f'{name} = "{value}"\n' for name, value in image.items())


def following(minimum, key=KEY):
    pem = json.dumps(release.public_pem(key))
    return f'[releases]\nminimum_version = "{minimum}"\nkeys = [{pem}]\n'


def signed(version, image, key=KEY):
    manifest = Manifest(format="keyturn-release", version=1, release=version, images=[image])
    return release.sign(manifest, key)


def made_on(platform, **options):
    return evidence(hardware=hardware_with(cpu_evidence=CPUS[platform]), **options)


@pytest.fixture
def reasons(tmp_path, monkeypatch):
    roots = replace(simulator().roots, intel=INTEL.root, simulated=False)
    monkeypatch.setattr(verification, "vendor_roots", lambda: roots)

    def reasons(evidence, tables):
        path = tmp_path / "policy.toml"
        path.write_text(f'models = ["{MODEL}"]\noperators = ["{OPERATOR}"]\n{tables}')
        verdict = verification.verify_saved(
            evidence, verification.load_policy(path), datetime.now(UTC)
        )
        unchecked = [check.name for check in verdict.checks if check.passed is None]
        assert verdict.accepted == (not verdict.reasons) and unchecked == ["freshness", "tls key"]
        return verdict.reasons

    return reasons


@each_platform
def test_every_pinned_register_counts(reasons, platform):
    made, image = made_on(platform), IMAGES[platform]
    assert reasons(made, pinning(image) + TABLES[platform]) == []
    for name, value in image.items():
        other = "f" * len(value)
        (reason,) = reasons(made, pinning(image | {name: other}) + TABLES[platform])
        assert reason.replace(f"{name} ", "") == f"image: expected {other}, found {value}"


@each_platform
def test_a_platform_needs_its_table(reasons, platform):
    others = "".join(table for name, table in TABLES.items() if name != platform)
    for tables in (others, ""):
        (reason,) = reasons(made_on(platform), pinning(IMAGES[platform]) + tables)
        assert reason.startswith("platform: expected") and reason.endswith(f"found {platform}")


@each_platform
def test_cpu_and_gpu_evidence_from_two_challenges_do_not_fit(reasons, platform):
    mixed = made_on(platform).model_copy(update={"cpu": made_on(platform).cpu})
    (reason,) = reasons(mixed, pinning(IMAGES[platform]) + TABLES[platform])
    assert reason.startswith("cpu binding: made for another challenge")


def test_the_paravisors_measurement_is_no_image(reasons):
    (reason,) = reasons(made_on("azure"), pinning(IMAGES["snp"]) + TABLES["snp"] + TABLES["azure"])
    assert reason.startswith("image: expected no image for azure")


@pytest.mark.parametrize(
    ("platform", "risk"), [("snp", "accept_host_acpi"), ("azure", "accept_guest_state")]
)
def test_a_known_risk_must_be_named(reasons, platform, risk):
    silent = TABLES[platform].replace(f"{risk} = true", "")
    (reason,) = reasons(made_on(platform), pinning(IMAGES[platform]) + silent)
    assert risk in reason


def test_a_policy_alone_cannot_name_a_paravisor_of_its_own(reasons, monkeypatch):
    own = partial(azure.evidence, simulator().cpu, id_key=b"\7" * 48)
    made = evidence(hardware=hardware_with(cpu_evidence=own))
    policy = pinning(IMAGES["azure"]) + TABLES["azure"]
    namings = f'id_keys = ["{"07" * 48}"]', f'paravisors = ["{cpu.MEASUREMENT.hex()}"]'
    for naming in namings:
        (reason,) = reasons(made, policy + naming)
        assert "KEYTURN_ALLOW_OTHER_PARAVISOR" in reason
    monkeypatch.setenv("KEYTURN_ALLOW_OTHER_PARAVISOR", "1")
    assert [reasons(made, policy + naming) for naming in namings] == [[], []]
    assert reasons(made, policy)[0].startswith("paravisor: expected")


@pytest.mark.parametrize(("cpuid", "processor"), [("191102", "genoa-x"), ("19a002", "siena")])
def test_a_floor_is_for_one_numbering_of_microcode(reasons, cpuid, processor):
    def cpu_evidence(data):
        report = cpu.unsigned_report(simulator().cpu, data)
        report[snp.CPUID] = bytes.fromhex(cpuid)
        signed = cpu.sign_report(simulator().cpu, report)
        return simulator().cpu_evidence(data).model_copy(update={"report": signed})

    other = evidence(hardware=hardware_with(cpu_evidence=cpu_evidence))
    for_genoa = pinning(IMAGES["snp"]) + TABLES["snp"]
    for_other = for_genoa.replace("genoa", processor)
    assert reasons(other, for_other) == []
    assert reasons(other, for_genoa) == [f"cpu firmware: expected genoa, found {processor}"]
    assert reasons(made_on("snp"), for_other) == [
        f"cpu firmware: expected {processor}, found genoa"
    ]


def test_tdx_needs_its_event_log(reasons):
    made = made_on("tdx")
    bare = made.model_copy(update={"cpu": made.cpu.model_copy(update={"event_log": None})})
    (reason,) = reasons(bare, pinning(IMAGES["tdx"]) + TABLES["tdx"])
    assert reason.startswith("event log")


@each_platform
def test_a_signed_release_stands_for_pins_until_it_is_too_old(reasons, platform):
    made = made_on(platform, release=signed("1.10", IMAGES[platform]))
    for minimum in ("1.9", "v1.10.0"):
        assert reasons(made, following(minimum) + TABLES[platform]) == []
    assert reasons(made, following("1.10.1") + TABLES[platform]) == [
        "release version: expected 1.10.1 or later, found 1.10"
    ]


@pytest.mark.parametrize(
    ("manifest", "failed"),
    [
        (None, ["release manifest", "image"]),
        (signed("2", IMAGES["tdx"], dump_key(p384())), ["release manifest", "image"]),
        (signed("2", IMAGES["tdx"] | {"rtmr1": "0" * 96}), ["image"]),
    ],
    ids=["none", "another signer", "another image"],
)
def test_only_the_signers_manifest_for_this_image_counts(reasons, manifest, failed):
    made, policy = made_on("tdx", release=manifest), following("1") + TABLES["tdx"]
    assert [reason.partition(":")[0] for reason in reasons(made, policy)] == failed
    assert reasons(made, pinning(IMAGES["tdx"]) + policy) == []


def test_an_old_evaluation_cannot_call_firmware_up_to_date(reasons):
    (reason,) = reasons(made_on("tdx"), pinning(IMAGES["tdx"]) + "[tdx]\nminimum_evaluation = 999")
    assert reason.startswith("tcb evaluation: expected 999 or later")


def test_a_floor_on_the_driver(reasons):
    made, policy = (
        made_on("tdx"),
        pinning(IMAGES["tdx"]) + TABLES["tdx"] + "[gpu]\nminimum_driver = ",
    )
    assert reasons(made, policy + '"550.144.03"') == []
    assert reasons(made, policy + '"1000"')[0].startswith("gpu driver: expected 1000 or later")


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (pinning(IMAGES["snp"]) + "[snp]", "snp.minimum_tcb: missing"),
        (pinning(azure.IMAGE) + "[azure]", "azure.minimum_tcb: missing"),
        (pinning(IMAGES["snp"]) + "[snp]\n" + FLOOR.replace("genoa", "turin"), "turin needs fmc"),
        (pinning(IMAGES["snp"]) + "[snp]\n" + FLOOR.replace("tee = 0,", ""), "tee: missing"),
        (
            pinning({"pcr4": "0" * 64, "pcr11": "0" * 64}),
            "should also pin pcr2, pcr9, pcr12, pcr13",
        ),
        (pinning({"mrtd": "0" * 96}), "should also pin rtmr0"),
        (pinning(INTEL.registers | {"pcr4": "0" * 64}), "pcr4 does not go with mrtd"),
        (pinning(INTEL.registers) + "[tdx]", "tdx.minimum_evaluation: missing"),
        (pinning(azure.IMAGE) + TABLES["azure"] + f'chip_ids = ["{"0" * 128}"]', "not all zeros"),
        (pinning(azure.IMAGE) + "[azure]\n" + FLOOR, "azure.minimum_guest_svn: missing"),
        (pinning({}), "should pin"),
        (pinning(INTEL.registers) + '[tdx]\nstatuses = ["Revoked"]', "statuses"),
        ('[releases]\nminimum_version = "1"', "identities or keys"),
        (following("1").replace('minimum_version = "1"', ""), "minimum_version: missing"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_policy_that_leaves_something_open_does_not_load(reasons, tables, cause):
    with pytest.raises(InputError, match=cause):
        reasons(None, tables)
