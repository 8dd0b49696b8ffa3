"""Fetching evidence, and judging it by a policy."""

import os
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import httpx2
from pydantic import ValidationError

from keyturn.client.http import TIMEOUT, api_error, connect, reaching
from keyturn.client.keeper import Keeper
from keyturn.client.verdict import Verdict
from keyturn.errors import AttestationRefused, explain
from keyturn.files import parse_toml, read_text
from keyturn_attestation.claims import Check, Claims, Statement
from keyturn_attestation.evidence import (
    CHALLENGE_SIZE,
    MAX_EVIDENCE_BYTES,
    AnyEvidence,
    Challenge,
    Evidence,
)
from keyturn_attestation.roots import vendor_roots
from keyturn_attestation.verify import appraisal, release
from keyturn_attestation.verify.certificates import fingerprint
from keyturn_policies.release import ReleasePolicy

EVIDENCE_SECONDS = 120
TRUST_SECONDS = 86_400  # keys are revoked, and firmware ages, while an appliance runs


@dataclass(frozen=True)
class Attested:
    """A statement that a policy has accepted, parsed and as it was bound."""

    statement: Statement
    text: str
    policy: ReleasePolicy
    time: float

    def holds(self, policy: ReleasePolicy) -> bool:
        unchanged = policy is self.policy or policy == self.policy
        return unchanged and 0 <= time.time() - self.time < TRUST_SECONDS


def load_policy(path: str | os.PathLike[str]) -> ReleasePolicy:
    """Quick enough to call for each request."""
    file = Path(path).expanduser()
    return _parse_policy(read_text(file), file)


@lru_cache(maxsize=256)
def _parse_policy(text: str, path: Path) -> ReleasePolicy:
    return parse_toml(text, ReleasePolicy, path)


def attest(url: str, policy: ReleasePolicy, keeper: Keeper | None = None) -> Attested:
    """The way to everything that sends a secret: it returns only if the evidence is accepted."""
    verdict = verify_live(url, policy)
    if keeper and verdict.evidence:
        keeper.keep(verdict.evidence, verdict.accepted)
    if not (verdict.accepted and isinstance(verdict.claims, Claims) and verdict.evidence):
        raise AttestationRefused(verdict.reasons)
    return Attested(verdict.claims.statement, verdict.evidence.statement, policy, time.time())


def verify_live(url: str, policy: ReleasePolicy) -> Verdict:
    challenge = secrets.token_bytes(CHALLENGE_SIZE)
    body, peer_certificate = _fetch(url, challenge)
    try:
        evidence = AnyEvidence.model_validate_json(body).current
    except ValidationError as error:
        return Verdict.failed("evidence", f"malformed: {explain(error)}")

    checks, claims = _appraise(evidence, policy, datetime.now(UTC))
    checks.insert(0, _check_freshness(challenge, evidence.challenge))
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
    checks, claims = appraisal.verify(evidence, roots, at)
    if claims and policy.releases and not policy.pins(claims.cpu):
        signature, manifest = release.verify(evidence.release, policy.releases)
        checks, claims = checks + signature, claims.model_copy(update={"release": manifest})
    return checks + (policy.check(claims) if claims else []), claims


def _check_freshness(sent: bytes, answered: bytes) -> Check:
    if answered == sent:
        return Check("freshness", True, "answers this client's challenge")
    detail = f"a replay: expected challenge {sent.hex()}, found {answered.hex()}"
    return Check("freshness", False, detail)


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
