"""Fetching evidence, and judging it by a policy."""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import httpx2
from pydantic import ValidationError

from keyturn.client.http import TIMEOUT, api_error, connect, deadline, reaching
from keyturn.client.keeper import Keeper
from keyturn.client.verdict import Verdict
from keyturn.errors import AttestationRefused, InputError, explain
from keyturn.files import expand, parse_toml, read_text
from keyturn_attestation.claims import AzureClaims, Check, Claims, Statement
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
from keyturn_policies.azure import KNOWN_ID_KEYS
from keyturn_policies.release import ReleasePolicy

EVIDENCE_SECONDS = 120
TRUST_SECONDS = 86_400  # keys are revoked, and firmware ages, while an appliance runs
TEXT_VARIABLE, FILE_VARIABLE = "KEYTURN_POLICY", "KEYTURN_POLICY_FILE"

PolicySource = Callable[[], ReleasePolicy]


class _Answer(NamedTuple):
    challenge: bytes
    body: bytes
    peer_certificate: bytes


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
    file = expand(path)
    return _parse_policy(read_text(file), file)


@lru_cache(maxsize=256)
def _parse_policy(text: str, path: Path) -> ReleasePolicy:
    return parse_toml(text, ReleasePolicy, path)


def read_once(path: str | os.PathLike[str]) -> PolicySource:
    policy = load_policy(path)
    return lambda: policy


@cache
def reread(path: str | Path) -> PolicySource:
    """Quick enough to call for each request. A pipe can be read only once."""
    file = expand(path).absolute()  # not resolved: Kubernetes swaps the links
    return partial(load_policy, file) if file.is_file() else read_once(path)


def find_policy(given: Path | None, remembered: str | None = None) -> PolicySource:
    """The one that is given, or else the environment's, or else the one that is remembered."""
    if given:
        return reread(given)
    text, file = (os.environ.get(name, "").strip() for name in (TEXT_VARIABLE, FILE_VARIABLE))
    if text and file:
        raise InputError(f"{TEXT_VARIABLE} and {FILE_VARIABLE} are both set; choose one")
    if "=" in text:
        return partial(_parse_policy, text.removeprefix("\ufeff"), Path(TEXT_VARIABLE))
    if path := file or text or remembered:  # a text that sets nothing can only be a path
        return reread(path)
    raise InputError(f"no policy is given, and neither {FILE_VARIABLE} nor {TEXT_VARIABLE} is set")


def attest(url: str, policy: PolicySource, keeper: Keeper | None = None) -> Attested:
    """The way to everything that sends a secret: it returns only if the evidence is accepted."""
    answer = _fetch(url)
    current = policy()  # only now, since the server chooses how long it takes
    verdict = _judge(answer, current)
    if keeper and verdict.evidence:
        keeper.keep(verdict.evidence, verdict.accepted)
    if not (verdict.accepted and isinstance(verdict.claims, Claims) and verdict.evidence):
        raise AttestationRefused(verdict.reasons)
    return Attested(verdict.claims.statement, verdict.evidence.statement, current, time.time())


def verify_live(url: str, policy: ReleasePolicy) -> Verdict:
    return _judge(_fetch(url), policy)


def _judge(answer: _Answer, policy: ReleasePolicy) -> Verdict:
    try:
        evidence = AnyEvidence.model_validate_json(answer.body).current
    except ValidationError as error:
        return Verdict.failed("evidence", f"malformed: {explain(error)}")

    checks, claims = _appraise(evidence, policy, datetime.now(UTC))
    checks.insert(0, _check_freshness(answer.challenge, evidence.challenge))
    if claims:
        checks.append(_check_tls_key(claims.statement.tls_certificate, answer.peer_certificate))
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
    if (
        claims
        and isinstance(claims.cpu, AzureClaims)
        and claims.cpu.snp.id_key not in KNOWN_ID_KEYS
    ):
        checks += _check_other_paravisor(claims.cpu.snp.id_key)
    if claims and policy.releases and not policy.pins(claims.cpu):
        signature, manifest = release.verify(evidence.release, policy.releases)
        checks, claims = checks + signature, claims.model_copy(update={"release": manifest})
    return checks + (policy.check(claims) if claims else []), claims


def _check_other_paravisor(id_key: str) -> list[Check]:
    """A paravisor can show any PCRs, so naming one is adding a root."""
    if os.environ.get("KEYTURN_ALLOW_OTHER_PARAVISOR") == "1":
        return []
    detail = (
        f"expected an ID key that keyturn knows as Microsoft's, found {id_key}; "
        "set KEYTURN_ALLOW_OTHER_PARAVISOR=1 to let the policy name another paravisor"
    )
    return [Check("roots", False, detail)]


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


def _fetch(url: str) -> _Answer:
    """Nothing is trusted yet, so no secret is sent."""
    challenge = secrets.token_bytes(CHALLENGE_SIZE)
    with (
        reaching(url),
        deadline(EVIDENCE_SECONDS) as trace,
        connect(httpx2.Client, verify=False, timeout=TIMEOUT) as client,
        client.stream(
            "POST",
            f"{url}/v1/evidence",
            content=Challenge(challenge=challenge).model_dump_json(),
            headers={"content-type": "application/json", "accept-encoding": "identity"},
            extensions={"trace": trace},
        ) as response,
    ):
        tls = response.extensions["network_stream"].get_extra_info("ssl_object")
        certificate = tls.getpeercert(True)
        body = bytearray()
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > MAX_EVIDENCE_BYTES:
                raise AttestationRefused([f"evidence: larger than {MAX_EVIDENCE_BYTES >> 20} MiB"])
    if response.status_code != 200:
        raise api_error(response.status_code, bytes(body))
    return _Answer(challenge, bytes(body), certificate)
