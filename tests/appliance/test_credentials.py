"""A reboot needs nobody: agents, proxies and clients with a credential, on a running appliance."""

import asyncio
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import openai
import pytest

import keyturn
from keyturn.client import adapters, line, operator, tokens
from keyturn.client.credential import Credential
from keyturn.client.credential_store import find_credentials
from keyturn.client.keyfile import KeyFile
from keyturn.client.line import Line
from keyturn.client.tenant import Tenant
from keyturn.client.verification import read_once
from keyturn.client.visitor import Holder, make_visit
from keyturn.errors import ApiError, KeyturnError
from keyturn.protocol.signing import public_key
from keyturn.protocol.visit import Receipt
from tests.support.adapters import upload
from tests.support.appliance import Appliance, answers, eventually, free_port
from tests.support.models import placeholder_model

HI = {"model": "m", "prompt": "hi", "max_tokens": 1}


class Party(Tenant):
    """A tenant in this test's home, with the credential that it exported at the start."""

    def __init__(self, host, name):
        super().__init__(name, host.url, host.policy)
        self.host = host
        self.onboard(operator.invite(f"{name}{time.monotonic_ns()}", "default", 600))
        self.token, self.credential = self.issue(), self.export()

    def issue(self):
        key_file = self.store.read()
        return tokens.issue(key_file, None, 3600).sign(key_file.identity)

    def export(self):
        return Credential.of(self.store.name, self.store.read()).line()

    def holder(self, credential=None):
        (store,) = find_credentials(credential or self.credential)
        return Holder(store, None, read_once(self.host.policy))

    def client(self):
        host = self.host
        return keyturn.http_client(host.url, policy=host.policy, credential=self.credential)

    def evict(self):
        """The engine drops this tenant's keys, which spares a test a reboot."""
        (engine,) = self.host.temporary.glob("*/engine/socket")
        with httpx2.Client(transport=httpx2.HTTPTransport(uds=str(engine))) as http:
            http.post(f"http://engine/evict/{self.store.read().tenant_id}").raise_for_status()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("credentials")
    with closing(Appliance(folder, placeholder_model(folder / "m"), ["stub_engine"])) as made:
        yield made.start()


@pytest.fixture
def party(host, home):
    home.mkdir()
    shutil.copy(host.home.path / "operator.key", home)
    (home / "records").touch()  # so holders have only their memory, even as root
    return lambda name="acme": Party(host, name)


@pytest.fixture
def verifications(monkeypatch):
    """Those for visits, in this process."""
    made, attest = [], line.attest
    monkeypatch.setattr(line, "attest", lambda *args: (made.append(1), attest(*args))[1])
    return made


def post(http, token, **body):
    body = body or {"json": HI}
    return http.post("/v1/completions", headers={"authorization": f"Bearer {token}"}, **body)


def test_a_reboot_needs_nobody(host, party, tmp_path, monkeypatch):
    names = "agent", "proxied", "also-proxied", "sync", "async", "unattended"
    by_agent, proxied, also_proxied, sync, by_async, unattended = map(party, names)
    (tmp_path / "file").touch()
    host.tenants.path.mkdir()
    container = {"KEYTURN_HOME": str(tmp_path / "file/home"), "HOME": str(tmp_path / "file/home")}
    container["KEYTURN_POLICY"], log, port = host.policy.read_text(), tmp_path / "log", free_port()
    (mounted := tmp_path / "mounted").write_text(f"{proxied.credential}\n{also_proxied.credential}")
    mounted.chmod(0o400)
    proxy = "proxy", "--url", host.url, "--port", port, "--credential-file", mounted
    processes = [
        host.tenants.spawn(*proxy, log=log, **container),
        host.tenants.spawn(
            "tenant", "agent", log=log, KEYTURN_CREDENTIAL=by_agent.credential, **container
        ),
    ]
    monkeypatch.setenv("KEYTURN_CREDENTIAL", by_async.credential)
    monkeypatch.setenv("KEYTURN_POLICY_FILE", str(host.policy))

    def api(token, url=host.url, kind=openai.OpenAI, **options):
        return kind(base_url=f"{url}/v1", api_key=token, max_retries=0, **options).completions

    async def burst():
        async with keyturn.async_http_client(host.url) as http:
            create = api(by_async.token, kind=openai.AsyncOpenAI, http_client=http).create
            await create(**HI)
            await asyncio.to_thread(host.restart)
            return await asyncio.gather(*(create(**HI) for _ in range(20)))

    local = f"http://127.0.0.1:{port}"
    eventually(lambda: answers(local) and "agent: the key is released" in log.read_text())
    with sync.client() as http:
        create = api(sync.token, http_client=http).create
        create(**HI)
        assert [len(answer.choices) for answer in asyncio.run(burst())] == [1] * 20
        assert list(create(**HI, stream=True))
        assert post(http, unattended.token).json()["error"]["code"] == "key_not_released"
    assert api(proxied.token, local).create(**HI).choices
    with pytest.raises(openai.InternalServerError, match="key is not in the engine"):
        api(unattended.token, local).create(**HI)
    assert not also_proxied.visit().released  # neither request was its own
    assert list(api(also_proxied.token, local).create(**HI, stream=True))
    eventually(lambda: host.outcome(by_agent.token) == "ok")
    assert host.outcome(unattended.token) == "key_not_released"
    for process in processes:
        process.terminate()
        assert process.wait(30) == 0
    assert not any(each.credential[30:60] in log.read_text() for each in (by_agent, proxied))


def test_an_old_disk_undoes_nothing_that_a_holder_has_heard(host, party, tmp_path, monkeypatch):
    """Each control is the same credential in a holder that was not running."""
    monkeypatch.setattr("keyturn.client.recovery.MIN_POLL_SECONDS", 0.2)
    cases = [party(name) for name in ("revokes", "erases", "robbed", "forks", "unheard")]
    revokes, erases, robbed, forks, unheard = cases
    shutil.copytree(host.home.path / "state", tmp_path / "backup")
    http, holders = revokes.client(), {each: each.holder() for each in (erases, robbed)}

    leaked, revokes.token = revokes.token, revokes.issue()
    tokens.revoke_token(revokes.store, leaked)
    tokens.revoke_token(unheard.store, unheard.token)
    erases.store.update(KeyFile.erased)
    robbed.revoke_credentials()
    holders[forks] = forks.holder(Credential.of("forks", forks.store.read().rotated()).line())
    forks.store.update(KeyFile.erased)
    for each in cases:
        each.visit()
    holders[erases].visit()
    for each, cause in (robbed, "revoked"), (forks, "cannot merge"):
        with pytest.raises(KeyturnError, match=cause):
            holders[each].visit()
    (polled,) = http._transport._recovery._stores
    eventually(lambda: polled.read().record == revokes.store.read().record)

    host.stop()
    shutil.rmtree(host.home.path / "state")
    shutil.copytree(tmp_path / "backup", host.home.path / "state")
    host.start()

    with http:
        assert post(http, revokes.token).status_code == 200
        assert post(http, leaked).status_code == 401
    with unheard.client() as http:
        assert post(http, unheard.token).status_code == 200
    for each, cause in (robbed, "revoked"), (forks, "cannot merge"):
        with pytest.raises(KeyturnError, match=cause):
            holders[each].release()
        assert each.holder().release().released
    assert erases.holder().release().released
    assert not holders[erases].release().released
    assert host.outcome(erases.token) == "key_not_released"


def test_requests_share_one_release(party, verifications):
    acme = party()
    with acme.client() as http, ThreadPoolExecutor(20) as pool:
        eventually(lambda: len(verifications) == 2)  # onboarding, and the first poll
        acme.evict()
        statuses = list(pool.map(lambda _: post(http, acme.token).status_code, range(20)))
    assert statuses == [200] * 20 and len(verifications) == 3


def test_a_streamed_body_is_not_sent_twice(party):
    acme, body = party(), httpx2.Request("POST", "https://a", json=HI).content
    acme.evict()
    with acme.client() as http:
        assert "request again" in post(http, acme.token, content=iter([body])).text
        assert post(http, acme.token, content=iter([body])).status_code == 200


def test_a_credential_follows_rotations_and_revives_no_erased_tenant(party, verifications):
    acme = party()
    acme.store.update(KeyFile.rotated)
    acme.release()
    acme.evict()
    with acme.client() as http:
        assert post(http, acme.token).status_code == 200
        acme.store.update(KeyFile.erased)
        acme.visit()
        before = len(verifications)
        assert all("is erased" in post(http, acme.token).text for _ in range(10))
        assert len(verifications) == before and not acme.visit().released
        acme.start()
        acme.evict()
        eventually(lambda: post(http, acme.token).status_code == 200)


def test_a_credential_signs_no_token_and_no_record(host, party):
    acme = party()
    key_file, stolen = acme.store.read(), acme.holder().store.read()
    claims, record = tokens.issue(key_file, None, 60), key_file.rotated().current_record
    secrets = [stolen.releaser, stolen.storage_key, stolen.sharing_seed, key_file.identity]
    outcomes = [host.outcome(claims.sign(secret)) for secret in secrets]
    assert outcomes == ["invalid_api_key"] * 3 + ["ok"]
    for secret in secrets[:3]:
        own = record.model_copy(update={"releaser": public_key(secret)}).sign(secret)
        with pytest.raises(ApiError, match="signature"):
            visit(host, stolen.model_copy(update={"record": own, "releaser": secret}))
    assert visit(host, stolen.model_copy(update={"record": record.sign(key_file.identity)}))


def visit(host, held, now=None):
    with closing(Line(host.url, read_once(host.policy))) as opened:
        made = make_visit(held, opened.attested, True, None, now or time.time())
        return opened.ask("/v1/tenant", Receipt, made).released


def test_revoking_undoes_what_a_credential_has_done(host, party, keyturn, home):
    acme = party()
    shutil.copy(acme.store.path, home / "tenants" / "copy.key")
    wrong = dict.fromkeys(("storage_key", "sharing_seed"), bytes(32))
    stolen = acme.holder().store.read().model_copy(update=wrong)
    acme.evict()
    assert visit(host, stolen, time.time() + 1e8)
    assert host.outcome(acme.token) == "invalid_api_key"
    assert "other keys" in keyturn("tenant", "release", "acme", status=1)

    assert "export acme" in keyturn("tenant", "revoke", "acme", "--credentials")
    assert host.outcome(acme.token) == "ok"
    for record, cause in (stolen.record, "newer record"), (acme.store.read().record, "signature"):
        with pytest.raises(ApiError, match=cause):
            visit(host, stolen.model_copy(update={"record": record}))
    second = acme.holder(acme.export())
    assert second.release().released

    keyturn("tenant", "revoke", "copy", "--credentials")  # it had not heard of the first
    with pytest.raises(KeyturnError, match="revoked"):
        second.release()
    keyturn("tenant", "release", "acme")


def test_revoking_keeps_adapters_readable_and_later_ones_from_the_thief(host, party):
    def served():
        models = "before", "after"
        return [name for name in models if host.post(acme.token, model=name).status_code == 200]

    acme = party()
    stolen = acme.holder().store.read()
    adapters.add(acme, "before", upload())
    acme.revoke_credentials()
    acme.visit()
    adapters.add(acme, "after", upload(1))
    acme.store.update(KeyFile.rotated)
    acme.release()
    acme.evict()
    assert acme.holder(acme.export()).release().released and served() == ["before", "after"]

    acme.evict()  # the engine stands in for the thief, with only the keys that it stole
    assert visit(host, acme.store.read().model_copy(update={"keys": stolen.keys}))
    assert served() == ["before"]


def test_status_shows_a_suspension_and_a_reinvite_takes_a_new_key(host, party, keyturn):
    acme, place = party(), ("--url", host.url, "--policy", host.policy)
    account, old = acme.visit().name, acme.store.read()
    keyturn("operator", "suspend", account, *place)
    assert "suspended    yes" in keyturn("tenant", "status", "acme")
    keyturn("operator", "resume", account, *place)

    invite = keyturn("operator", "reinvite", account, *place).strip()
    with pytest.raises(ApiError, match="blocked"):
        acme.holder().release()
    onboard = "tenant", "onboard", "acme", "--invite", invite, *place
    assert "Move that file away" in keyturn(*onboard, status=2) and acme.store.read() == old
    acme.store.path.unlink()
    assert keyturn(*onboard) == keyturn(*onboard)
    assert acme.visit().name == account and acme.store.read().identity != old.identity
