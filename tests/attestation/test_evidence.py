"""Whole evidence: its parts belong together, and none of them may be missing."""

import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.gateway.batching import Batcher
from keyturn.protocol.sealing import ReleaseKey
from keyturn_attestation import merkle
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import AnyEvidence, SignedManifest, answer, collect, gpu_nonce
from keyturn_attestation.simulate import gpu
from keyturn_attestation.simulate.pki import certificate, p384
from keyturn_attestation.verify import appraisal
from keyturn_attestation.verify.certificates import fingerprint, verify_chain
from keyturn_attestation.verify.spdm import ENABLED, Field
from tests.support.appliance import eventually, simulator
from tests.support.impostor import evidence, hardware_with, statement


def verify(evidence, roots=None, later=timedelta()):
    return appraisal.verify(evidence, roots or simulator().roots, datetime.now(UTC) + later)


def failed(evidence, **options):
    return [check.name for check in verify(evidence, **options)[0] if not check.passed]


def nonce_of(evidence):
    return gpu_nonce(merkle.root(evidence.challenge, evidence.path), evidence.statement)


def test_honest_evidence_passes_every_check_and_yields_its_statement():
    honest = evidence()
    checks, claims = verify(honest)
    assert {check.name: check.passed for check in checks} == dict.fromkeys(
        [
            *("cpu report", "cpu certificate", "cpu revocation", "cpu binding"),
            *("gpu report", "gpu firmware id", "gpu binding", "gpu measurements"),
            "gpu mode",
            *("driver rim", "vbios rim", "gpu revocation", "driver revocation", "vbios revocation"),
        ],
        True,
    )
    assert claims.simulated and claims.statement.model_dump_json() == honest.statement


@pytest.mark.parametrize("part", ["challenge", "path", "statement", "gpus", "cpu"])
def test_a_part_of_other_valid_evidence_does_not_fit(part):
    mixed = evidence().model_copy(update={part: getattr(evidence(), part)})
    assert "cpu binding" in failed(mixed)
    assert verify(mixed)[1] is None


def test_no_character_of_a_document_can_change_unnoticed():
    text = evidence(
        release=SignedManifest(manifest=b"a manifest", bundle=b"a bundle")
    ).model_dump_json()
    values = list(re.finditer(r'"[\w-]{10,}=*"[,\]}]', text))
    assert failed(AnyEvidence.model_validate_json(text).current) == [] and len(values) > 20
    choose = random.Random(0).randrange
    for value in values * 3:
        at = choose(value.start() + 1, value.end() - 6)  # base64 ends in spare bits
        changed = text[:at] + "AB"[text[at] == "A"] + text[at + 1 :]
        assert failed(AnyEvidence.model_validate_json(changed).current)


def test_the_cpu_report_binds_the_very_gpu_report():
    honest = evidence()
    same_nonce = simulator().gpu_evidence(nonce_of(honest))
    assert failed(honest.model_copy(update={"gpus": same_nonce})) == ["cpu binding"]


@pytest.mark.parametrize("other", ["challenge", "boot"])
def test_a_cpu_cannot_vouch_for_an_old_gpu_report(other):
    """Each boot has new keys, and so a new statement."""
    challenge, keys = os.urandom(32), ReleaseKey().public

    def answered(hardware, challenge, release_key):
        reports = partial(collect, hardware, statement(release_key=release_key))
        return answer([challenge], reports)[0]

    old = answered(simulator(), challenge, keys).gpus
    replaying = hardware_with(gpu_evidence=lambda nonce: old)
    assert failed(answered(replaying, challenge, keys)) == []
    later = (os.urandom(32), keys) if other == "challenge" else (challenge, ReleaseKey().public)
    assert failed(answered(replaying, *later)) == ["gpu binding"]


def test_each_of_several_gpus_counts():
    def two(change):
        def gpu_evidence(nonce):
            first, second = (simulator().gpu_evidence(nonce)[0] for _ in range(2))
            return [first, second.model_copy(update=change)]

        return evidence(hardware=hardware_with(gpu_evidence=gpu_evidence))

    honest = two({})
    assert failed(honest) == [] and len(verify(honest)[1].gpus) == 2
    assert failed(honest.model_copy(update={"gpus": honest.gpus[:1]})) == ["cpu binding"]
    refusals = [check for check in verify(two({"vbios_rim": None}))[0] if not check.passed]
    assert [(check.name, check.detail[:6]) for check in refusals] == [("vbios rim", "GPU 1:")]


@pytest.mark.parametrize(
    ("part", "missing", "checks"),
    [
        ("cpu", {"crl": None}, ["cpu revocation"]),
        ("gpu", {"driver_rim": None}, ["driver rim"]),
        ("gpu", {"ocsp": []}, ["driver revocation", "gpu revocation", "vbios revocation"]),
    ],
)
def test_missing_collateral_refuses(part, missing, checks):
    honest = evidence()
    if part == "cpu":
        stripped = honest.model_copy(update={"cpu": honest.cpu.model_copy(update=missing)})
    else:
        stripped = honest.model_copy(update={"gpus": [honest.gpus[0].model_copy(update=missing)]})
    assert sorted(c.name for c in verify(stripped)[0] if c.passed is False) == checks


def test_expired_collateral_refuses():
    honest = evidence()
    assert failed(honest, later=timedelta(hours=12)) == []
    assert "gpu revocation" in failed(honest, later=timedelta(days=2))
    assert "cpu revocation" in failed(honest, later=timedelta(days=50))


def test_a_policy_without_a_manifest_root_excuses_nothing():
    roots = replace(simulator().roots, nvidia_rim=frozenset())
    assert [check.name for check in verify(evidence(), roots)[0] if check.passed is False] == [
        "driver rim",
        "vbios rim",
    ]


@pytest.mark.parametrize(
    "flag", ["confidential", "developer_tools", "production", "plain_links", ""]
)
def test_a_gpu_in_another_mode_is_refused(flag):
    good = simulator().gpu_mode()
    mode = good.model_copy(update={flag: not getattr(good, flag)}) if flag else None
    checks, _ = verify(evidence(gpu_mode=mode))
    assert [check.name for check in checks if check.passed is False] == ["gpu mode"]


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({Field.FEATURE_FLAG: b"\1\0"}, []),
        ({Field.FEATURE_FLAG: b"\2\0"}, ["gpu mode"]),
        ({Field.FEATURE_FLAG: b"\3\0"}, ["gpu mode"]),
        ({Field.PROTECTED_PCIE_STATUS: ENABLED}, ["gpu mode"]),
    ],
)
def test_a_signed_mode_counts_whatever_the_driver_says(fields, refused):
    def gpu_evidence(nonce):
        report = gpu.report(simulator().gpu, nonce, fields=fields)
        return [simulator().gpu_evidence(nonce)[0].model_copy(update={"report": report})]

    assert failed(evidence(hardware=hardware_with(gpu_evidence=gpu_evidence))) == refused


@pytest.mark.parametrize("is_authority", [True, False])
def test_only_an_authority_can_issue(is_authority):
    root, middle, leaf, now = p384(), p384(), p384(), datetime.now(UTC)
    chain = [
        certificate("leaf", leaf, "middle", middle, ca=False),
        certificate("middle", middle, "root", root, ca=is_authority),
        certificate("root", root, "root", root, ca=True),
    ]
    if is_authority:
        assert (
            verify_chain(chain, {fingerprint(chain[-1])}, now)[0].public_key() == leaf.public_key()
        )
    else:
        with pytest.raises(InvalidEvidence, match="may not issue"):
            verify_chain(chain, {fingerprint(chain[-1])}, now)


@given(st.lists(st.binary(min_size=32, max_size=32), min_size=2, max_size=40, unique=True))
def test_merkle_paths_prove_members_only(challenges):
    outsider, *members = challenges
    root, paths = merkle.build(members)
    for member, path in zip(members, paths, strict=True):
        assert merkle.root(member, path) == root != merkle.root(outsider, path)


def test_challenges_that_wait_together_share_one_report():
    gate, reports = threading.Event(), []

    def slow_reports(root):
        reports.append(root)
        gate.wait()
        return collect(simulator(), statement(), root)

    batcher = Batcher(slow_reports)
    challenges = [os.urandom(32) for _ in range(20)]
    with ThreadPoolExecutor(21) as pool:
        pool.submit(batcher.answer, bytes(32))
        eventually(lambda: reports)
        answers = pool.map(batcher.answer, challenges)
        eventually(lambda: len(batcher._waiting) == 20)
        gate.set()
        for challenge, reply in zip(challenges, answers, strict=True):
            assert reply.challenge == challenge and failed(reply) == []
    assert len(reports) == 2
