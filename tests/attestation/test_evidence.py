import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from keyturn.attester.batching import Batcher
from keyturn_attestation import merkle, nvidia
from keyturn_attestation.certificates import fingerprint, verify_chain
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import collect, verify
from keyturn_attestation.simulator import _certificate
from tests.support.appliance import eventually, simulator
from tests.support.impostor import statement

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def evidence():
    return collect(simulator(), statement(), [os.urandom(32), os.urandom(32)])[0]


def failed(evidence, roots=None):
    checks, _ = verify(evidence, roots or simulator().roots, NOW)
    return [check.name for check in checks if check.passed is False]


def test_honest_evidence_yields_its_statement():
    honest = evidence()
    _, claims = verify(honest, simulator().roots, NOW)
    assert failed(honest) == []
    assert claims.simulated and claims.statement.model_dump_json() == honest.statement


@pytest.mark.parametrize("part", ["challenge", "path", "statement", "nvidia", "snp"])
def test_a_part_of_other_valid_evidence_does_not_fit(part):
    mixed = evidence().model_copy(update={part: getattr(evidence(), part)})
    assert "cpu report" in failed(mixed)
    assert verify(mixed, simulator().roots, NOW)[1] is None


def test_cpu_report_binds_the_very_gpu_report():
    honest = evidence()
    same_nonce = simulator().gpu_report(nvidia.parse_unverified(honest.nvidia.report).nonce)
    assert failed(honest.model_copy(update={"nvidia": same_nonce})) == ["cpu report"]


def test_real_hardware_fails_closed_while_firmware_is_unchecked():
    assert failed(evidence(), replace(simulator().roots, simulated=False)) == ["firmware"]


@pytest.mark.parametrize("is_authority", [True, False])
def test_only_an_authority_can_issue(is_authority):
    root, middle, leaf = (ec.generate_private_key(ec.SECP384R1()) for _ in range(3))
    chain = [
        _certificate("leaf", leaf, "middle", middle, ca=False),
        _certificate("middle", middle, "root", root, ca=is_authority),
        _certificate("root", root, "root", root, ca=True),
    ]
    if is_authority:
        assert verify_chain(chain, {fingerprint(chain[-1])}, NOW) == leaf.public_key()
    else:
        with pytest.raises(InvalidEvidence, match="may not issue"):
            verify_chain(chain, {fingerprint(chain[-1])}, NOW)


@given(st.lists(st.binary(min_size=32, max_size=32), min_size=2, max_size=40, unique=True))
def test_merkle_paths_prove_members_only(challenges):
    outsider, *members = challenges
    root, paths = merkle.build(members)
    for member, path in zip(members, paths, strict=True):
        assert merkle.root(member, path) == root != merkle.root(outsider, path)


@given(st.integers(0, 4000), st.integers(0, 40), st.binary(max_size=40))
def test_gpu_parser_accounts_for_every_byte_or_refuses(start, cut, inserted):
    report = simulator().gpu_report(bytes(32)).report
    spliced = report[:start] + inserted + report[start + cut :]
    with suppress(InvalidEvidence):
        assert nvidia.parse_unverified(spliced).signed == spliced[:-96]


def test_challenges_that_wait_together_share_one_report():
    gate, reports = threading.Event(), []

    def slow_statement(certificate):
        reports.append(certificate)
        gate.wait()
        return statement()

    batcher = Batcher(slow_statement, simulator())
    challenges = [os.urandom(32) for _ in range(50)]
    with ThreadPoolExecutor(51) as pool:
        pool.submit(batcher.answer, b"tls", bytes(32))
        eventually(lambda: reports)
        answers = pool.map(lambda challenge: batcher.answer(b"tls", challenge), challenges)
        eventually(lambda: len(batcher._waiting.get(b"tls", ())) == 50)
        gate.set()
        for challenge, answer in zip(challenges, answers, strict=True):
            assert answer.challenge == challenge and failed(answer) == []
    assert len(reports) == 2
