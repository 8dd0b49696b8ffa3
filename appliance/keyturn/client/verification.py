"""Fetching evidence, and judging it by a policy."""

import os
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import httpx2
from pydantic import ValidationError

from keyturn.client.http import TIMEOUT, api_error, connect, reaching
from keyturn.errors import AttestationRefused, explain
from keyturn.files import read_toml
from keyturn_attestation import evidence as attestation
from keyturn_attestation.certificates import fingerprint, vendor_roots
from keyturn_attestation.claims import Check, Claims, Statement
from keyturn_attestation.evidence import CHALLENGE_SIZE, Challenge, Evidence
from keyturn_policies.release import ReleasePolicy

MAX_EVIDENCE_BYTES = 1 << 20
EVIDENCE_SECONDS = 120


@dataclass(frozen=True)
class Attested:
    """A statement that the policy accepts, parsed and as it was bound."""

    statement: Statement
    text: str


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    claims: Claims | None = None
    evidence: Evidence | None = None

    @classmethod
    def failed(cls, name: str, detail: str) -> Self:
        return cls([Check(name, False, detail)])

    @property
    def reasons(self) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in self.checks if check.passed is False]

    @property
    def accepted(self) -> bool:
        return self.claims is not None and not self.reasons


def load_policy(path: str | os.PathLike[str]) -> ReleasePolicy:
    return read_toml(Path(path).expanduser(), ReleasePolicy)


def attest(url: str, policy: ReleasePolicy) -> Attested:
    """The way to everything that sends a secret: it returns only if the evidence is accepted."""
    verdict = verify_live(url, policy)
    if not (verdict.accepted and verdict.claims and verdict.evidence):
        raise AttestationRefused(verdict.reasons)
    return Attested(verdict.claims.statement, verdict.evidence.statement)


def verify_live(url: str, policy: ReleasePolicy) -> Verdict:
    challenge = secrets.token_bytes(CHALLENGE_SIZE)
    body, peer_certificate = _fetch(url, challenge)
    try:
        evidence = Evidence.model_validate_json(body)
    except ValidationError as error:
        return Verdict.failed("evidence", f"malformed: {explain(error)}")

    checks, claims = _appraise(evidence, policy, datetime.now(UTC))
    fresh = evidence.challenge == challenge
    detail = "answers this client's challenge" if fresh else "answers another challenge: a replay"
    checks.insert(0, Check("freshness", fresh, detail))
    if claims:
        checks.append(_check_tls_key(claims.statement.tls_certificate, peer_certificate))
    return Verdict(checks, claims, evidence)


def verify_saved(evidence: Evidence, policy: ReleasePolicy, at: datetime) -> Verdict:
    checks, claims = _appraise(evidence, policy, at)
    unknown = "saved evidence shows what was, not what is"
    return Verdict(
        [Check("freshness", None, unknown), *checks, Check("tls key", None, unknown)],
        claims,
        evidence,
    )


def _appraise(
    evidence: Evidence, policy: ReleasePolicy, at: datetime
) -> tuple[list[Check], Claims | None]:
    # Operators hand out policies, so a policy alone must not be able to add roots.
    if policy.simulated and os.environ.get("KEYTURN_ALLOW_SIMULATED") != "1":
        detail = "the policy names a simulator's; set KEYTURN_ALLOW_SIMULATED=1 to trust them"
        return [Check("roots", False, detail)], None
    roots = policy.simulated.roots if policy.simulated else vendor_roots()
    checks, claims = attestation.verify(evidence, roots, at)
    return checks + (policy.check(claims) if claims else []), claims


def _check_tls_key(attested: bytes, peer: bytes) -> Check:
    if peer == attested:
        return Check("tls key", True, "this connection ends in the attested gateway")
    expected, found = fingerprint(attested), fingerprint(peer)
    return Check("tls key", False, f"a relay: expected certificate {expected}, found {found}")


def _fetch(url: str, challenge: bytes) -> tuple[bytes, bytes]:
    """The evidence and the server's certificate. Nothing is trusted yet, so no secret is sent."""
    deadline = time.monotonic() + EVIDENCE_SECONDS
    with (
        reaching(url),
        connect(httpx2.Client, verify=False, timeout=TIMEOUT) as client,
        client.stream(
            "POST",
            f"{url}/v1/evidence",
            content=Challenge(challenge=challenge).model_dump_json(),
            headers={"content-type": "application/json", "accept-encoding": "identity"},
        ) as response,
    ):
        tls = response.extensions["network_stream"].get_extra_info("ssl_object")
        certificate = tls.getpeercert(True)
        body = bytearray()
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > MAX_EVIDENCE_BYTES or time.monotonic() > deadline:
                limits = f"{MAX_EVIDENCE_BYTES >> 20} MiB or {EVIDENCE_SECONDS} s"
                raise AttestationRefused([f"evidence: takes more than {limits}"])
    if response.status_code != 200:
        raise api_error(response.status_code, bytes(body))
    return bytes(body), certificate
