"""Adapters through the command and the gateway, over the stub engine."""

import json
from contextlib import closing

import pytest

from keyturn.client import adapters
from keyturn.engine.ticket import Ticket
from tests.support.adapters import fault, tensors, upload
from tests.support.appliance import Appliance
from tests.support.customers import Customer
from tests.support.models import placeholder_model
from tests.support.office import Office


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model, patches = placeholder_model(folder / "m"), ["stub_engine", "adapter_faults.on_cue"]
    with closing(Appliance(folder, model, patches)) as made:
        made.set_table("adapters", max_mib=4)
        yield made.start()


class Owner(Customer):
    def __init__(self, host, monkeypatch, keyturn, folder, **limits):
        super().__init__(host, monkeypatch, **limits)
        self.keyturn, self.folder = keyturn, folder

    def run(self, action, *arguments, **options):
        return self.keyturn("tenant", "adapter", action, self.name, *arguments, **options)

    def save(self, what):
        self.folder.mkdir(exist_ok=True)
        (self.folder / adapters.CONFIG).write_text(json.dumps(what.config))
        (self.folder / adapters.WEIGHTS).write_bytes(what.weights)
        return self.folder

    def add(self, name, what=None, *more, **options):
        return self.run("add", name, self.save(what or upload()), *more, **options)

    def get(self, route):
        return self.appliance.http.get(route, headers={"authorization": f"Bearer {self.token}"})

    def models(self):
        return [model.id for model in self.appliance.openai(self.token).models.list()]

    def asked(self, model, **fields):
        """What vLLM would have been asked."""
        return self.post("/v1/chat/completions", model=model, **fields).json()["body"]

    @property
    def files(self):
        return [*self.appliance.home.path.glob(f"adapters/{self.tenant.store.read().tenant_id}/*")]


@pytest.fixture
def join(host, monkeypatch, keyturn, tmp_path):
    return lambda **limits: Owner(host, monkeypatch, keyturn, tmp_path / "saved", **limits)


@pytest.fixture
def owner(join):
    return join()


def test_add_list_and_remove(owner):
    assert "has no adapters" in owner.run("list")
    added = json.loads(owner.add("tone", upload(), "--json"))
    assert (added["name"], added["rank"], added["state"]) == ("tone", 4, "served")
    assert json.loads(owner.run("list", "--json")) == {"adapters": [added]}
    assert owner.run("list").startswith("tone  rank 4")
    assert owner.models() == ["m", "tone"] and owner.get("/v1/models/tone").json()["parent"] == "m"
    assert owner.post(model="tone").status_code == 200

    owner.run("remove", "tone")
    assert owner.models() == ["m"] and owner.post(model="tone").status_code == 404
    assert not owner.files and "no adapter tone" in owner.run("remove", "tone", status=1)


def test_an_adapter_that_matches_no_layer_is_refused_and_not_listed(owner):
    wrapped = {name.replace("layers", "wrapper.layers"): each for name, each in tensors().items()}
    assert "matches no layer" in owner.add("tone", upload(wrapped), status=1)
    assert owner.models() == ["m"] and not owner.files


def test_another_tenants_adapter_looks_like_no_model_at_all(join, host):
    a, b = join(), join()
    a.add("ledger-v2")

    def answers(who, name):
        responses = (
            who.get(f"/v1/models/{name}"),
            who.post(model=name),
            who.post(model=name, stream=True),
        )
        return [(response.status_code, response.text) for response in responses]

    assert [status for status, _ in answers(a, "ledger-v2")] == [200] * 3
    assert b.models() == ["m"] and answers(b, "ledger-v2") == answers(b, "no-such-model")
    assert [status for status, _ in answers(b, "ledger-v2")] == [404] * 3
    assert "no adapter" in b.run("remove", "ledger-v2", status=1)

    with fault(host, "by name alone"):
        assert [who.post(model="ledger-v2").status_code for who in (a, b)] == [200, 200]


def test_each_version_has_a_partition_of_its_own_and_shares_nothing(owner, host):
    owner.keyturn("tenant", "sharing", owner.name, "pool")
    messages = [{"role": "system", "content": "a" * 300}, {"role": "user", "content": "hi"}]

    def partition(model):
        asked = owner.asked(model, messages=messages)
        ticket = Ticket.of(asked["vllm_xargs"])
        return asked["cache_salt"], ticket.member.pool or bool(ticket.eligible)

    owner.add("tone")
    base, old, again = partition("m"), partition("tone"), partition("tone")
    owner.add("tone")
    new = partition("tone")
    assert old == again and len({base[0], old[0], new[0]}) == 3
    assert (base[1], old[1], new[1]) == (True, False, False)

    with fault(host, "no partition"):
        assert partition("tone") == base


def test_an_applications_token_can_neither_add_nor_inspect(owner, host):
    headers = {"authorization": f"Bearer {owner.token}"}
    responses = [owner.get("/v1/adapters"), owner.get("/v1/adapters/terms")]
    responses.append(host.http.post("/v1/adapters", headers=headers, content=b"x"))
    assert [response.json()["error"]["code"] for response in responses] == ["owner_only"] * 3
    owner.token = owner.token_for(None, owner=True)
    assert owner.get("/v1/adapters/terms").json()["max_bytes"] == 4 << 20


def test_the_gateway_holds_any_client_to_the_size_limit(owner, host):
    headers = {"authorization": f"Bearer {owner.token_for(None, owner=True)}"}

    def status(content):
        return host.http.post("/v1/adapters", headers=headers, content=content).status_code

    assert [status(b"x" * (4 << 20)), status(b"x" * (6 << 20)), status(iter([b"x"]))] == [
        400,
        413,
        413,
    ]
    large = adapters.Upload(upload().config, bytes((4 << 20) + 1))
    assert "takes 4,194,304 at most" in owner.add("large", large, status=1)


def test_the_plan_caps_uploads_and_requests(join, host, keyturn, monkeypatch):
    owner, poor = join(adapters=2), join(adapters=1)
    for name in "ab":
        owner.add(name)
    assert "allows 2 adapters" in owner.add("c", status=1)
    Office(host, keyturn, monkeypatch).run("plan", owner.name, poor.name)
    assert owner.models() == ["m", "a"] and "beyond the plan" in owner.run("list")
    assert [owner.post(model=name).status_code for name in "ab"] == [200, 403]


def test_a_suspended_tenant_can_remove_but_not_add(owner, host, keyturn, monkeypatch):
    owner.add("tone")
    Office(host, keyturn, monkeypatch).run("suspend", owner.name)
    assert "suspended" in owner.add("other", status=1)
    owner.run("remove", "tone")
    assert not owner.files


def test_one_whose_file_is_lost_is_removed_by_its_id(owner):
    owner.add("tone")
    owner.files[0].unlink()
    assert owner.post(model="tone").json()["error"]["code"] == "adapter_unusable"
    line = owner.run("list")
    assert "missing or damaged" in line
    owner.run("remove", line.split()[0])
    assert "has no adapters" in owner.run("list")


def test_patterns_are_spelled_out_as_peft_matches_them(owner):
    layers = {"model.layers.0.self_attn.v_proj": 2, "model.layers.1.self_attn.v_proj": 6}
    weights = tensors()
    for layer, rank in layers.items():
        weights |= tensors(rank=rank, modules={layer: (32, 64)})
    patterns = {r"0\.self_attn\.v_proj": 2, "v_proj": 6, "proj": 9}
    assert json.loads(owner.add("a", upload(weights, rank_pattern=patterns), "--json"))["rank"] == 6


def test_a_config_as_windows_saves_it_and_a_files_path_are_taken(owner):
    config = owner.save(upload()) / adapters.CONFIG
    config.write_text(json.dumps(upload().config, indent=2), "utf-8-sig", newline="\r\n")
    assert "Added" in owner.run("add", "tone", owner.folder / adapters.WEIGHTS)


def test_a_folder_that_cannot_be_sent_is_told_why(owner):
    def complaint(name, content):
        path = owner.save(upload()) / name
        path.unlink() if content is None else path.write_bytes(content)
        return owner.run("add", "tone", owner.folder, status=2)

    for content, cause in {
        None: "adapter_config.json",
        b"{'r': 4}": "not valid JSON",
        b"[" * 100_000: "not valid JSON",
        b"[]": "not a JSON object",
        "{}".encode("utf-16"): "not UTF-8",
        b'{"lora_alpha": NaN}': "holds NaN",
        b'{"bias": "\\ud800"}': "broken text",
        b'{"a":' * 400 + b"0" + b"}" * 400: "deep nesting",
        b'{"rank_pattern": {"(": 1}}': "bad pattern",
        b'{"rank_pattern": {"a{99999999999}": 1}}': "bad pattern",
    }.items():
        assert cause in complaint(adapters.CONFIG, content)
    assert "git lfs pull" in complaint(adapters.WEIGHTS, b"version https://git-lfs.github.com/spec")
    assert "cannot read" in complaint(adapters.WEIGHTS, None)
    (owner.folder / "adapter_model.bin").write_bytes(b"PK")
    assert "only safetensors" in complaint(adapters.WEIGHTS, None)
    assert "an adapter's name is" in owner.add("../tone", status=2)


def test_it_outlasts_a_rotation_and_a_reboot_but_not_an_erasure(owner, host):
    name = "ledger-of-secrets"
    owner.add(name)
    owner.keyturn("tenant", "rotate", owner.name)
    assert owner.post(model=name).status_code == 200
    host.restart()
    assert owner.post(model=name).json()["error"]["code"] == "key_not_released"
    owner.keyturn("tenant", "release", owner.name)
    assert owner.post(model=name).status_code == 200
    assert owner.files and not host.files_holding(name.encode())
    assert not host.files_holding(next(iter(tensors().values()))[0].tobytes())

    owner.keyturn("tenant", "erase", owner.name)
    assert not owner.files and "has no adapters" in owner.run("list")
    owner.keyturn("tenant", "release", owner.name)
    assert owner.models() == ["m"]
