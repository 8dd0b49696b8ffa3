"""Backup and restore on running appliances, with whole, damaged and hostile files."""

import hashlib
import io
import shutil
import sqlite3
import tarfile
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.client import backups, operator
from keyturn.client.keyfile import KeyFile
from keyturn.errors import ApiError
from keyturn.gateway.backups import transfer
from keyturn.gateway.backups.restoring import restore_from
from keyturn.gateway.state import State
from keyturn.protocol.backup import STATE, BackupArguments, Member, RestoreArguments, pack, unpack
from keyturn.protocol.holdings import Holdings, file_name, version
from keyturn.protocol.invite import Invite
from keyturn.protocol.order import Order
from keyturn.protocol.signing import public_key
from tests.support.appliance import Appliance
from tests.support.models import placeholder_model
from tests.support.office import Office

FOLDER = f"adapters/{'0' * 64}"
NAME = file_name("a" * 32, version(1, "f" * 64))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backups")
    with closing(Appliance(folder, placeholder_model(folder / "m"), ["stub_engine"])) as made:
        yield made.start()


@pytest.fixture
def office(host, keyturn, monkeypatch):
    return Office(host, keyturn, monkeypatch)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keyturn.backup"


def packed(members):
    return b"".join(pack(Member.of(*member) for member in members.items()))


def unpacked(data):
    return {member.name: b"".join(member.chunks) for member in unpack([data])}


def test_a_backup_is_private_whole_and_overwrites_nothing(office, file):
    office.onboard("saver")
    adapter = office.add_adapter("saver")
    (adapter.parent / "link").symlink_to(office.appliance.home.path / "operator.key")
    assert office.json("backup", file)["bytes"] == file.stat().st_size
    assert file.stat().st_mode & 0o777 == 0o600 and [*file.parent.iterdir()] == [file]
    name = f"adapters/{adapter.parent.name}/{adapter.name}"
    with tarfile.open(file) as archive:
        assert archive.extractfile(name).read() == adapter.read_bytes()
        assert not any(each.endswith("link") for each in archive.getnames())

    file.write_text("precious")
    assert "exists already" in office.run("backup", file, status=2)
    assert file.read_text() == "precious"
    office.run("backup", file, "--replace")
    assert name in unpacked(file.read_bytes())


def test_a_restore_brings_back_what_is_missing_and_undoes_nothing(host, office, file):
    names = ["dropped", "evicted", "robbed", "late", "careful", "bitten"]
    tokens = {name: office.onboard(name) for name in names}
    adapters = {name: office.add_adapter(name) for name in names}
    invite = operator.invite("newcomer", "default", 60)
    assert host.outcome(tokens["late"]) == "ok"
    office.run("backup", file)

    assert host.outcome(tokens["late"]) == "ok"
    newcomer = office.join("newcomer", invite)
    office.run("remove", "dropped", "evicted")
    office.join("usurper", operator.invite("evicted", "default", 60))
    office.run("reinvite", "robbed")
    office.run("suspend", "late")
    office.keyturn("tenant", "revoke", "careful", tokens["careful"])
    adapters["bitten"].write_bytes(b"rotten")
    assert not office.serves(tokens["bitten"])

    expected = {"returned": ["dropped"], "left_out": ["evicted"], "adapter_files": 2}
    assert office.json("restore", file) == expected
    assert "brought back: none" in office.run("restore", file)
    office.keyturn("tenant", "release", "dropped")
    outcomes = [host.outcome(token) for token in (*tokens.values(), newcomer)]
    refused = "invalid_api_key"
    assert outcomes == ["ok", refused, refused, "tenant_suspended", refused, "ok", "ok"]
    assert [path.exists() for path in adapters.values()] == [True, False, False, True, True, True]
    assert office.serves(tokens["bitten"]) and office.serves(tokens["dropped"])
    assert office.requests("late") == [2]
    with pytest.raises(ApiError, match="has been used"):
        office.join("freeloader", invite)


def test_a_restore_revives_no_adapter_that_its_tenant_has_put_away(office, file):
    names = ["eraser", "remover", "replacer", "returner"]
    tokens = {name: office.onboard(name) for name in names}
    adapters = {name: office.add_adapter(name) for name in names}
    office.run("backup", file)

    for command in ("erase", "release"):
        office.keyturn("tenant", command, "eraser")
    office.keyturn("tenant", "adapter", "remove", "remover", "tone")
    office.add_adapter("replacer", seed=1)
    office.run("remove", "returner")  # the control: its record still names the adapter
    office.onboard("returner")

    assert office.json("restore", file)["adapter_files"] == 1
    assert [path.exists() for path in adapters.values()] == [False, False, False, True]
    assert [*map(office.serves, tokens.values())] == [False, False, True, True]


def test_a_restore_onto_a_new_appliance(host, office, file, make_appliance, monkeypatch, tmp_path):
    (plans := tmp_path / "plans.toml").write_text("[gold]\nweight = 3")
    office.run("plans", plans)
    token, revoked = office.onboard("mover", "gold"), office.token("mover")
    stale = shutil.copy(host.home.path / "tenants" / "mover.key", tmp_path)
    office.keyturn("tenant", "revoke", "mover", revoked)
    office.add_adapter("mover")
    assert office.serves(token)
    office.onboard("waiter")
    office.onboard("debtor")
    office.run("suspend", "debtor")
    invite = office.run("reinvite", "waiter")
    office.run("backup", file)
    before = [office.json(command) for command in ("tenants", "plans")]

    new = make_appliance()
    for name in ("operator.key", "appliance.toml"):
        shutil.copy(host.home.path / name, new.home.path)
    shutil.copytree(host.home.path / "tenants", new.home.path / "tenants")
    shutil.copy(stale, new.home.path / "tenants")
    office = Office(new.start(), office.keyturn, monkeypatch)
    assert "mover" in office.json("restore", file)["returned"]
    assert [office.json(command) for command in ("tenants", "plans")] == before
    assert office.requests("mover") == [1]
    place = "--url", new.url, "--policy", new.policy
    office.keyturn("tenant", "release", "mover", *place)
    assert office.serves(token) and new.outcome(revoked) == "invalid_api_key"
    assert "blocked" in office.keyturn("tenant", "release", "waiter", *place, status=1)
    assert new.outcome(office.join("heir", invite)) == "ok"

    # Each appliance has served what the other has not, and the two add up.
    assert host.outcome(token) == "ok"
    Office(host, office.keyturn, monkeypatch).run("backup", file, "--replace")
    office = Office(new, office.keyturn, monkeypatch)
    office.run("restore", file)
    assert office.requests("mover") == [3] and office.listed("waiter")["status"] == "active"


def test_only_what_the_operator_has_signed_for_is_restored(host, office, file):
    def outcome(order, content=None):
        route, headers = "/v1/operator/restore", {"authorization": f"Bearer {order}"}
        answer = host.http.post(route, content=content or data, headers=headers).json()
        return answer["error"]["message"] if "error" in answer else answer["returned"]

    office.onboard("signed")
    office.run("backup", file)
    office.run("remove", "signed")
    data, inspected = file.read_bytes(), backups.inspect(file)
    members = unpacked(data)
    other = packed(members | {STATE: members[STATE][:-1] + b"?"})
    with operator.Console(host.url, host.policy) as console:
        order = console.sign("restore", inspected)
        assert "signature fails" in outcome(Order.unverified(order).sign(bytes(32)))
        assert "another route" in outcome(console.sign("backup", BackupArguments()))
        assert "signed for" in outcome(order, other)
        assert "cut short" in outcome(order, data[:-2000])
        huge = inspected.model_copy(update={"size": 1 << 60})
        assert "free bytes" in outcome(console.sign("restore", huge))
        escaping = packed(members | {f"{FOLDER}/../../../escaped": b"x"})
        signed = RestoreArguments(sha256=hashlib.sha256(escaping).hexdigest(), size=len(escaping))
        assert "does not belong" in outcome(console.sign("restore", signed), escaping)
    assert office.listed("signed") is None
    assert not [*(host.home.path / "adapters" / ".backups").iterdir()]
    assert outcome(order) == ["signed"]

    for content, cause in [(data[:-1], "cut short"), (b"x" * 600, "does not begin as")]:
        file.write_bytes(content)
        assert cause in office.run("restore", file, status=2)


SAMPLE = packed({STATE: b"state", f"{FOLDER}/{NAME}": b"sealed" * 100})


@given(st.integers(0, len(SAMPLE) - 1), st.integers(1, 255))
def test_any_cut_or_changed_byte_is_noticed(place, change):
    changed = SAMPLE[:place] + bytes([SAMPLE[place] ^ change]) + SAMPLE[place + 1 :]
    for damaged in (SAMPLE[:place], changed, SAMPLE + bytes([change])):
        with pytest.raises(ApiError, match="no usable backup"):
            unpacked(damaged)


@pytest.mark.parametrize(
    "name",
    ["/etc/x", "../x", "adapters/../x", f"{STATE}-wal"]
    + [f"{FOLDER}/{name}" for name in ("..", "a/b", "code.py", f"{NAME}.pth")],
)
def test_a_backup_names_no_other_path(name):
    assert len(unpacked(SAMPLE)) == 2
    for members in ({STATE: b"", name: b""}, {name: b""}):
        with pytest.raises(ApiError, match="does not belong"):
            unpacked(packed(members))


def test_a_backup_holds_no_link():
    with tarfile.open(fileobj=(link := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo(STATE)).type = tarfile.SYMTYPE
        archive.addfile(member)
    with pytest.raises(ApiError, match="damaged"):
        next(unpack([SAMPLE[:1024], link.getvalue()]))


def test_a_link_in_the_snapshots_place_is_not_read(tmp_path):
    def members():
        return [b"".join(each.chunks) for each in transfer._files(snapshot, tmp_path, [])]

    (secret := tmp_path / "secret").write_bytes(b"the VM's own")
    (snapshot := tmp_path / STATE).symlink_to(secret)
    with pytest.raises(OSError, match="symbolic links"):
        members()
    secret.replace(snapshot)
    assert members() == [b"the VM's own"]


@pytest.mark.parametrize("name", [STATE, f"{FOLDER}/{NAME}"])
def test_a_link_in_an_uploads_place_is_not_written_to(tmp_path, name):
    (own := tmp_path / "own").write_text("the VM's own")
    (tmp_path / FOLDER).mkdir(parents=True)
    (link := tmp_path / name).symlink_to(own)
    with pytest.raises(ApiError, match="twice"):
        transfer._save([Member.of(name, b"uploaded")], tmp_path)
    link.unlink()
    transfer._save([Member.of(name, b"uploaded")], tmp_path)
    assert (own.read_text(), link.read_text()) == ("the VM's own", "uploaded")


class Scene:
    """An empty state, and an unpacked backup of one tenant with one adapter."""

    def __init__(self, folder):
        self.live, saved = State(folder / "live"), State(folder / "saved")
        self.unpacked, self.adapters = folder / "unpacked", folder / "adapters"
        self.key = KeyFile.generate("https://localhost", "policy")
        self.version = version(1, hashlib.sha256(b"sealed").hexdigest())
        self.key = self.holding(Holdings().adding("a" * 32, self.version))
        invite = Invite(id="1", name="acme", plan="gold", exp=0)
        saved.register(public_key(self.key.identity), invite, self.key.record)
        self.adapters.mkdir()
        (self.unpacked / "adapters" / self.key.tenant_id).mkdir(parents=True)
        self.put_adapter(b"sealed")
        saved.db.execute("VACUUM INTO ?", (str(self.unpacked / STATE),))

    def put_adapter(self, content):
        folder = self.unpacked / "adapters" / self.key.tenant_id
        (folder / file_name("a" * 32, self.version)).write_bytes(content)

    def holding(self, adapters):
        return self.key.with_record(self.key.current_record.holding(adapters))

    def edit(self, script):
        with closing(sqlite3.connect(self.unpacked / STATE)) as db:
            db.executescript(script)

    def restore(self):
        return restore_from(self.unpacked, self.live.path, self.adapters)

    def is_empty(self):
        return not [*self.live.db.execute("SELECT 1 FROM accounts")] and not [
            *self.adapters.glob("*/*")
        ]


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA user_version = 3", "a later release"),
        ("DROP TABLE plans; CREATE VIEW plans AS SELECT 'a', '{}'", "other tables"),
        ("CREATE TRIGGER t AFTER INSERT ON plans BEGIN SELECT 1; END", "other tables"),
        ("UPDATE accounts SET name = '=cmd()'", "damaged"),
        ("UPDATE accounts SET changed = 1 << 62", "damaged"),
        ("UPDATE tenants SET id = '../../state'", "damaged"),
        ("UPDATE tenants SET identity = zeroblob(32)", "damaged"),
        ("UPDATE used_invites SET id = CAST(x'ff' AS TEXT)", "damaged"),
        ("""INSERT INTO plans VALUES ('gold', '{"weight": 0}')""", "damaged"),
        ("INSERT INTO usage VALUES (1, 1, 1, 1, 1, -5, 1)", "damaged"),
        ("PRAGMA writable_schema = ON; UPDATE sqlite_schema SET rootpage = 2", "damaged"),
    ],
)
def test_a_hostile_state_changes_nothing(scene, script, cause):
    scene.edit(script)
    with pytest.raises(ApiError, match=cause):
        scene.restore()
    assert scene.is_empty()


def test_usage_merges_to_the_larger_count_of_each_row(scene):
    """The two copies number their meters differently."""
    scene.edit("""
        INSERT INTO meters VALUES (1, 'a', '', NULL), (2, 'b', '', NULL);
        INSERT INTO usage VALUES (1, 1, 1, 1, 1, 1, 1), (1, 2, 1, 1, 1, 1, 9),
            (1, 1, 2, 1, 1, 1, 1), (2, 1, 1, 1, 1, 1, 1);
    """)
    scene.live.db.executescript("""
        INSERT INTO meters VALUES (2, 'a', '', NULL);
        INSERT INTO usage VALUES (2, 1, 1, 5, 5, 5, 5), (2, 2, 1, 1, 1, 1, 2);
    """)
    scene.restore()
    rows = "SELECT account, hour, run, completion_tokens FROM usage JOIN meters ON id = meter"
    expected = {("a", 1, 1, 5), ("a", 2, 1, 9), ("a", 1, 2, 1), ("b", 1, 1, 1)}
    assert set(scene.live.db.execute(rows)) == expected


def test_a_failure_at_the_last_step_changes_nothing(scene, monkeypatch):
    def fail(path):
        if path == scene.adapters:
            assert [*scene.adapters.glob("*/*")]
            raise OSError

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("keyturn.gateway.backups.restoring.sync", fail)
        scene.restore()
    assert scene.is_empty()
    scene.put_adapter(b"sealed")
    assert scene.restore().adapter_files == 1 and not scene.is_empty()


def test_an_adapter_that_was_removed_erased_or_damaged_stays_away(scene):
    tenant, held = scene.key.tenant_id, scene.key.current_record.adapters
    scene.put_adapter(b"rotten")
    assert scene.restore().adapter_files == 0
    scene.put_adapter(b"sealed")
    for later in (scene.holding(held.removing("a" * 32)), scene.key.erased()):
        scene.live.keep_record(tenant, later.record)
        assert scene.restore().adapter_files == 0 and scene.live.record(tenant) == later.record
    scene.live.keep_record(tenant, "damaged")
    assert scene.restore().adapter_files == 1 and scene.live.record(tenant) == scene.key.record
