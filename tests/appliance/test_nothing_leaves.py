"""No key and no token leaves a client unless the evidence is accepted.

Each case runs twice: as shipped, and as its own control, with the one defence against it off.
"""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx2
import openai
import pytest

import keyturn
from keyturn.client import line, operator, pin, tenant, transport, verification
from keyturn.client.proxy import Proxy
from keyturn.errors import AttestationRefused, InputError, KeyturnError, Unreachable
from keyturn.gateway.tls import TlsIdentity
from keyturn_attestation import evidence
from keyturn_attestation.claims import Check
from keyturn_attestation.simulate import cpu
from keyturn_attestation.verify import appraisal, nvidia, snp
from keyturn_policies import release
from tests.support.appliance import Home, simulator
from tests.support.impostor import MODEL, OPERATOR, hardware_with, policy_text

TOKEN = "the-secret-token"


def onboard(url, policy):
    operator.init("model")
    tenant.Tenant("a", url, policy).onboard(operator.invite("a", "default", 60))


def sync_client(url, policy):
    http = keyturn.http_client(url, policy=policy)
    openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN, http_client=http).models.list()


def async_client(url, policy):
    async def call():
        http = keyturn.async_http_client(url, policy=policy)
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=TOKEN, http_client=http) as api:
            await api.models.list()

    asyncio.run(call())


def proxy(url, policy):
    async def call():
        app = Proxy(transport.AsyncTransport(url, transport.read_once(policy)))
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http:
            return await http.get("http://proxy/v1/models", headers={"authorization": TOKEN})

    if (response := asyncio.run(call())).status_code == 502:
        raise AttestationRefused([response.json()["error"]["message"]])


def no_policy_checks(case):
    case.patch(release.ReleasePolicy, "check", lambda *_: [])


def replayed(case):
    old = case.server.evidence()
    case.server.answer = lambda challenge: old
    return "freshness", lambda: case.patch(
        verification, "secrets", SimpleNamespace(token_bytes=lambda size: old.challenge)
    )


def replayed_and_relabelled(case):
    old = case.server.evidence()
    case.server.answer = lambda challenge: old.model_copy(update={"challenge": challenge})
    root = appraisal.merkle.root(old.challenge, old.path)
    return "another challenge", lambda: case.patch(appraisal.merkle, "root", lambda *_: root)


def altered_statement(case):
    def answer(challenge):
        honest = case.server.evidence(challenge, model="another")
        return honest.model_copy(update={"statement": honest.statement.replace("another", MODEL)})

    case.server.answer = answer

    def defence_off():
        for module in (appraisal, evidence):
            case.patch(module, "gpu_nonce", lambda root, statement: root)

    return "another challenge or statement", defence_off


def answer_with(case, **replacements):
    hardware = hardware_with(**replacements)
    case.server.answer = lambda challenge: case.server.evidence(challenge, hardware)


def changed_cpu(case, change):
    def cpu_evidence(data):
        honest = simulator().cpu_evidence(data)
        return honest.model_copy(update=change(honest))

    answer_with(case, cpu_evidence=cpu_evidence)


def changed_gpu(case, change):
    def gpu_evidence(nonce):
        return [gpu.model_copy(update=change(gpu)) for gpu in simulator().gpu_evidence(nonce)]

    answer_with(case, gpu_evidence=gpu_evidence)


def altered_report(changed, offset, module):
    def spoil(honest):
        report = bytearray(honest.report)
        report[offset] ^= 1
        return {"report": bytes(report)}

    def attack(case):
        changed(case, spoil)
        return "signature", lambda: case.patch(module, "verify_report_signature", lambda *_: None)

    return attack


def lacking(changed, reason, **missing):
    def attack(case):
        changed(case, lambda _: missing)
        return reason, lambda: case.patch(appraisal, "required", list)

    return attack


def guest_with(field, value, reason):
    def sign_changed(honest):
        report = bytearray(honest.report)
        report[field] = value.to_bytes(field.stop - field.start, "little")
        return {"report": cpu.sign_report(simulator().cpu, report)}

    def attack(case):
        changed_cpu(case, sign_changed)
        return reason, lambda: no_policy_checks(case)

    return attack


def gpu_mode(reason, **changes):
    def attack(case):
        mode = simulator().gpu_mode().model_copy(update=changes)
        case.server.answer = lambda challenge: case.server.evidence(challenge, gpu_mode=mode)
        return reason, lambda: case.patch(appraisal, "verify_gpu_mode", lambda *_: "")

    return attack


def stating(reason, **changes):
    def attack(case):
        case.server.answer = lambda challenge: case.server.evidence(challenge, **changes)
        return reason, lambda: no_policy_checks(case)

    return attack


def other_settings(case):
    case.policy.write_text(f'settings = ["sha256:{"0" * 64}"]\n' + policy_text())
    return "settings: expected", lambda: no_policy_checks(case)


def roots_not_named(case):
    case.policy.write_text(policy_text(with_roots=False))
    return "untrusted root", lambda: case.patch(
        verification, "vendor_roots", lambda: simulator().roots
    )


def simulation_not_allowed(case):
    case.monkeypatch.delenv("KEYTURN_ALLOW_SIMULATED")
    return "KEYTURN_ALLOW_SIMULATED", lambda: case.monkeypatch.setenv(
        "KEYTURN_ALLOW_SIMULATED", "1"
    )


def no_pinning(case):
    for module in (line, pin):
        case.patch(module, "pinned_context", lambda certificate: False)


def relayed(case):
    genuine = TlsIdentity().certificate
    case.server.answer = lambda challenge: case.server.evidence(challenge, tls_certificate=genuine)

    def defence_off():
        case.patch(verification, "_check_tls_key", lambda *_: Check("tls key", True, ""))
        no_pinning(case)

    return "a relay", defence_off


def relayed_after_verification(case):
    """The challenge is passed through to the genuine server; later connections are intercepted."""
    genuine = case.server.tls.certificate

    def answer(challenge):
        case.server.tls = TlsIdentity()
        return case.server.evidence(challenge, tls_certificate=genuine)

    case.server.answer = answer
    return "a relay", lambda: no_pinning(case)


ATTACKS = {
    "replayed": replayed,
    "replayed and relabelled": replayed_and_relabelled,
    "altered statement": altered_statement,
    "altered cpu report": altered_report(changed_cpu, 0x100, snp),
    "altered gpu report": altered_report(changed_gpu, -1, nvidia),
    "no crl": lacking(changed_cpu, "cpu revocation", crl=None),
    "no ocsp": lacking(changed_gpu, "gpu revocation", ocsp=[]),
    "gpu not confidential": gpu_mode("confidential mode on, found it off", confidential=False),
    "gpu tools on": gpu_mode("developer tools off, found them on", developer_tools=True),
    "old firmware": guest_with(slice(0x1E7, 0x1E8), 1, "committed microcode: expected"),
    "debuggable": guest_with(snp.POLICY, snp.POLICY_DEBUG, "debugging"),
    "migratable": guest_with(snp.POLICY, snp.POLICY_MIGRATION_AGENT, "migration agent"),
    "unprivileged": guest_with(snp.VMPL, 1, "privilege level"),
    "other image": guest_with(snp.MEASUREMENT, 7, "image: expected"),
    "other model": stating("model: expected", model=MODEL.replace("11", "12")),
    "other operator": stating("operator: expected", operator=OPERATOR.replace("33", "34")),
    "mode not named": stating("cache mode: expected sealed, found rotated", cache_mode="rotated"),
    "other settings": other_settings,
    "roots not named": roots_not_named,
    "simulation not allowed": simulation_not_allowed,
    "relayed": relayed,
    "relayed after verification": relayed_after_verification,
}


@pytest.fixture
def case(impostor, monkeypatch, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(policy_text())
    return SimpleNamespace(
        server=impostor, policy=policy, monkeypatch=monkeypatch, patch=monkeypatch.setattr
    )


@pytest.mark.parametrize("client", [onboard, sync_client, async_client, proxy])
@pytest.mark.parametrize("attack", ATTACKS)
def test_nothing_is_sent(case, attack, client):
    reason, _ = ATTACKS[attack](case)
    with pytest.raises(AttestationRefused, match=reason):
        client(case.server.url, case.policy)
    assert case.server.received == []


@pytest.mark.parametrize("client", [onboard, sync_client, async_client, proxy])
@pytest.mark.parametrize("attack", ATTACKS)
def test_control_secrets_are_sent_with_the_defence_off(case, attack, client):
    _, defence_off = ATTACKS[attack](case)
    defence_off()
    client(case.server.url, case.policy)
    assert (b'"proof"' if client is onboard else TOKEN.encode()) in case.server.received[0]


@pytest.mark.parametrize(
    "answer",
    ["", "{}", "[" * 100_000, " " * (3 << 20), json.dumps({"version": "a" * 99_999})],
    ids=len,
)
def test_garbage_for_evidence(case, answer):
    case.server.answer = lambda challenge: answer
    with pytest.raises(AttestationRefused, match="evidence") as refusal:
        sync_client(case.server.url, case.policy)
    assert len(str(refusal.value)) < 1000


def test_a_server_that_drips_cannot_hold_a_client(case):
    def drip(handler):
        with suppress(OSError):
            for _ in range(600):
                handler.wfile.write(b"HTTP/1.1 102 Processing\r\n\r\n")
                time.sleep(0.05)
            handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    case.patch(case.server.RequestHandlerClass, "do_POST", drip)
    case.patch(verification, "EVIDENCE_SECONDS", 0.3)
    with pytest.raises(Unreachable, match=r"no whole answer in 0\.3 s"):
        verification.verify_live(case.server.url, None)


@pytest.mark.parametrize("change", ["other image", "other model"])
def test_a_long_lived_client_follows_a_restart_but_not_to_another_appliance(case, change):
    with keyturn.http_client(case.server.url, policy=case.policy) as http:
        for _ in range(2):
            assert http.get("/v1/models").status_code == 200
            case.server.tls = TlsIdentity()
        reason, _ = ATTACKS[change](case)
        with pytest.raises(AttestationRefused, match=reason):
            http.get("/v1/models")
    assert len(case.server.received) == 2


def test_a_client_talks_to_its_own_appliance_only(case):
    with keyturn.http_client(case.server.url, policy=case.policy) as http:
        for elsewhere in (case.server.url.replace("https", "http"), "https://127.0.0.1:1"):
            with pytest.raises(InputError, match="base_url"):
                http.get(f"{elsewhere}/v1/models")
    with pytest.raises(KeyturnError, match="round verification"):
        keyturn.http_client(case.server.url, policy=case.policy, proxy="http://127.0.0.1:1")


def test_a_server_cannot_write_to_the_terminal(case, home):
    honest = json.loads(case.server.evidence().model_dump_json())
    case.server.answer = lambda challenge: json.dumps(honest | {"\x1b[2J\nAccepted": 1})
    shown = Home(home).run("verify", case.server.url, "--policy", case.policy, status=1).stdout
    assert "[2J Accepted" in shown and "\x1b" not in shown


def test_waiting_requests_share_one_failed_verification(case):
    attempts = []
    case.server.answer = lambda challenge: (attempts.append(1), time.sleep(1), "{}")[-1]
    with keyturn.http_client(case.server.url, policy=case.policy) as http:
        with ThreadPoolExecutor(5) as pool:
            failures = [pool.submit(http.get, "/v1/models") for _ in range(5)]
        assert {type(failure.exception()) for failure in failures} == {AttestationRefused}
        assert len(attempts) == 1
        case.server.answer = case.server.evidence
        assert http.get("/v1/models").status_code == 200
