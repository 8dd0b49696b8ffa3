"""Adapters on a disk that the host controls."""

import errno
import io
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.engine.adapters import envelope, shelf
from keyturn.engine.adapters.envelope import CHUNK_BYTES, Address, Damaged, Label, Reader, Writer
from keyturn.errors import ApiError
from keyturn.protocol.holdings import file_name
from tests.support.adapters import tensors, upload
from tests.support.appliance import eventually
from tests.support.libraries import Owner, are_scaled

NAME = "ledger-of-secrets"
WIDE = {"wide": (8, 1 << 17)}  # three chunks


def rebooted(boot, owner, **options):
    return Owner(boot(**options), owner.key_file)


def test_it_is_back_after_a_reboot_and_a_release_and_not_before(boot, owner):
    owner.add(NAME)
    owner.engine = boot()
    assert owner.outcome(NAME) == "key_not_released"
    owner.take(owner.key_file)
    assert owner.states() == {NAME: "served"} and not owner.engine.worker.loads
    assert are_scaled(owner.weights(NAME), tensors())


@pytest.mark.parametrize("encrypted", [True, False], ids=["defended", "control"])
def test_the_disk_shows_no_weights_names_or_config(owner, monkeypatch, encrypted):
    if not encrypted:
        cipher = SimpleNamespace(encrypt=lambda nonce, plain, _: plain)
        monkeypatch.setattr(envelope.Address, "cipher", lambda *_: cipher)
    owner.add(NAME)
    (path,) = (path for path in owner.engine.folder.rglob("*") if path.is_file())
    seen = (
        bytes(path) + path.read_bytes() + owner.key_file.current_record.model_dump_json().encode()
    )
    needles = [
        NAME.encode(),
        b"q_proj",
        b"lora_alpha",
        *(t[0].tobytes() for t in tensors().values()),
    ]
    assert {needle in seen for needle in needles} == {not encrypted}


def test_files_do_not_show_equal_names_or_weights_or_a_names_length(owner):
    other = Owner(owner.engine)
    for who, name in (owner, "a"), (other, "a"), (other, "a" * 64):
        who.add(name)
    files = owner.files + other.files
    assert (
        len({path.name[:32] for path in files}) == len({p.read_bytes()[-64:] for p in files}) == 3
    )
    assert len({path.stat().st_size for path in files}) == 1


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


def chunks_swapped(data):
    size = envelope.CHUNK_BYTES + envelope.TAG_BYTES
    first = len(envelope.MAGIC) + envelope.SALT_BYTES + envelope.LABEL_BYTES + envelope.TAG_BYTES
    second, third = first + size, first + 2 * size
    return data[:first] + data[second:third] + data[first:second] + data[third:]


DAMAGE = {
    "magic": flipped(0),
    "salt": flipped(30),
    "label": flipped(100),
    "weights": flipped(1_500_000),
    "last byte": flipped(-1),
    "reordered": chunks_swapped,
    "cut": lambda data: data[:-4112],
    "extended": lambda data: data + b"\0",
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_changed_file_is_not_served_until_it_is_put_back(boot, damage):
    owner, weights = Owner(boot(modules=WIDE)), tensors(modules=WIDE)
    owner.add(NAME, upload(weights))
    (path,) = owner.files
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert owner.outcome(NAME) == "adapter_unusable"
    path.write_bytes(whole)
    assert are_scaled(owner.weights(NAME), weights) and len(owner.engine.worker.adapters) == 1


@pytest.mark.parametrize(
    "make", [lambda path: None, os.mkfifo, os.mkdir], ids=["gone", "pipe", "dir"]
)
def test_a_missing_file_is_listed_and_harms_no_other(owner, make):
    owner.add(NAME)
    (path,) = owner.files
    owner.add("other")
    path.unlink()
    make(path)
    assert owner.states() == {None: "missing", "other": "served"}
    assert [owner.outcome(NAME), owner.outcome("other")] == ["adapter_unusable", "ok"]
    owner.add(NAME)
    assert owner.outcome(NAME) == "ok"


@pytest.mark.parametrize("bound", [True, False], ids=["defended", "control"])
@pytest.mark.parametrize("moved_to", ["tenant", "name"])
def test_a_file_opens_in_no_other_place_even_if_a_record_names_it(
    owner, monkeypatch, moved_to, bound
):
    if not bound:
        anywhere = envelope.Address(bytes(32), "", "", 0).cipher(b"")
        monkeypatch.setattr(envelope.Address, "cipher", lambda *_: anywhere)
    owner.add(NAME)
    stored = owner.holdings.version_of(owner.name_id(NAME))
    taker, name = (Owner(owner.engine), NAME) if moved_to == "tenant" else (owner, "other")
    (folder := owner.engine.folder / taker.id).mkdir(exist_ok=True)
    shutil.copy(owner.files[0], folder / file_name(taker.name_id(name), stored))
    taker.hold(taker.holdings.adding(taker.name_id(name), stored))
    assert taker.outcome(name) == ("adapter_unusable" if bound else "ok")


@pytest.mark.parametrize("named", ["own", "forged"], ids=["defended", "control"])
def test_not_even_the_storage_key_can_put_other_weights_under_the_record(owner, named):
    own, forged = (owner.send(owner.body(NAME, upload(seed))) for seed in (1, 2))
    shutil.copy(*(next(p for p in owner.files if stored in p.name) for stored in (forged, own)))
    owner.hold(owner.holdings.adding(owner.name_id(NAME), own if named == "own" else forged))
    assert owner.outcome(NAME) == ("adapter_unusable" if named == "own" else "ok")


def test_a_forged_file_cannot_end_early_to_escape_its_digest():
    def read(size, *more):
        file, address = io.BytesIO(), Address(bytes(32), "tenant", "name", 1)
        label = Label(name=NAME, model="", created=0, rank=1, weights=1, size=size)
        writer = Writer(file, address, label)
        writer.write(bytes(CHUNK_BYTES))
        digest = writer.finish()
        for chunk in more:
            writer._seal(chunk)
        file.seek(0)
        return b"".join(iter(Reader(file, address, "other" if more else digest).chunk, b""))

    assert len(read(CHUNK_BYTES)) == CHUNK_BYTES  # the control
    with pytest.raises(Damaged):
        read(CHUNK_BYTES + 1, b"")


def test_a_restored_disk_brings_back_neither_old_weights_nor_a_removed_adapter(boot, owner):
    owner.add(NAME, upload(1))
    owner.add("removed")
    before, old = owner.key_file, {path: path.read_bytes() for path in owner.files}
    owner.add(NAME, upload(2))
    owner.remove("removed")
    (new,) = owner.files

    def restore():
        for path, data in old.items():
            path.write_bytes(data)

    restore()
    assert are_scaled(Owner(boot(), before).weights(NAME), tensors(1))  # so the files are good
    after = rebooted(boot, owner)
    assert after.files == [new] and after.outcome("removed") == "model_not_found"
    assert are_scaled(after.weights(NAME), tensors(2))
    with pytest.raises(ApiError, match="record"):
        after.take(before)


@pytest.mark.parametrize("change", [KeyFile.rotated, KeyFile.without_credentials])
def test_it_survives_a_new_cache_key(boot, owner, change):
    owner.add(NAME)
    owner.take(change(change(owner.key_file)))
    owner.add("later", upload(1))
    for each in owner, rebooted(boot, owner):
        assert are_scaled(each.weights(NAME), tensors())
        assert are_scaled(each.weights("later"), tensors(1))


def test_a_revoked_credential_opens_only_what_was_added_before(owner):
    owner.add("before")
    stolen = owner.engine.keyring.holder(owner.id).storage_keys
    owner.take(owner.key_file.without_credentials())
    owner.add("after")
    thief = SimpleNamespace(tenant=owner.id, storage_keys=stolen, adapters=owner.holdings)
    label = owner.engine.library.shelf.label
    assert label(thief, owner.name_id("before")) and not label(thief, owner.name_id("after"))


def test_nothing_is_written_under_a_key_that_the_tenant_does_not_hold(owner):
    with pytest.raises(ApiError, match="other keys"):
        owner.add(NAME, key_check="0" * 32)
    assert not owner.files


def test_erasing_deletes_them_from_the_disk_and_the_worker_for_good(owner):
    other = Owner(owner.engine)
    for each in owner, other:
        each.add(NAME)
        each.weights(NAME)
    owner.send(owner.body("unfinished", upload()))
    assert len(owner.files) == len(owner.engine.worker.adapters) == 2
    owner.take(owner.key_file.erased())
    assert not owner.files and len(owner.engine.worker.adapters) == 1
    owner.take(owner.key_file.revived())
    assert [owner.outcome(NAME), other.outcome(NAME)] == ["model_not_found", "ok"]
    owner.add(NAME)
    assert owner.outcome(NAME) == "ok"


def test_erasing_needs_no_release_first(boot, owner):
    owner.add(NAME)
    assert not Owner(boot(), owner.key_file.erased()).files


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ({"model": f"sha256:{'9' * 64}"}, "other_model"),
        ({"max_rank": 8}, "over_limits"),
        ({"slots": 0}, "over_limits"),
    ],
)
def test_after_a_change_of_model_or_limits_it_is_kept_but_not_served(boot, owner, change, state):
    owner.add(NAME, upload(tensors(rank=16), r=16))
    changed = rebooted(boot, owner, **change)
    assert changed.states() == {NAME: state} and changed.outcome(NAME) != "ok"
    assert not changed.engine.worker.loads
    assert rebooted(boot, owner).outcome(NAME) == "ok"


def test_a_plan_caps_the_number_and_a_smaller_one_serves_the_oldest(owner):
    owner.most = 2
    for name in "abb":
        owner.add(name)
    with pytest.raises(ApiError, match="allows 2 adapters"):
        owner.add("c")
    owner.most = 1
    assert owner.states() == {"a": "served", "b": "over_plan"}
    assert [owner.outcome(name) for name in "ab"] == ["ok", "too_many_adapters"]


def test_uploads_that_no_record_names_change_nothing_and_do_not_pile_up(owner):
    owner.add(NAME)
    for seed in range(1, 8):
        owner.send(owner.body(NAME, upload(seed)))
    assert len(owner.files) == 1 + shelf.MAX_WAITING
    for path in owner.files:
        os.utime(path, (0, time.time() - shelf.WAITING_SECONDS - 1))
    owner.take(owner.key_file)
    assert len(owner.files) == 1 and are_scaled(owner.weights(NAME), tensors())


def test_a_broken_upload_or_a_full_disk_leaves_the_old_adapter(owner, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    owner.add(NAME)
    body = owner.body(NAME, upload(1))
    with pytest.raises(ApiError, match="cut short"):
        owner.send(body[:-100], len(body))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ApiError, match="cannot use its disk"):
        owner.send(body)
    eventually(lambda: not [*(owner.engine.folder / ".drafts").iterdir()])
    assert len(owner.files) == 1 and are_scaled(owner.weights(NAME), tensors())
