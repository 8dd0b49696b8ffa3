"""The parked blocks' store by itself: budgets, tiers and a disk that misbehaves."""

import hashlib
import os
import tempfile
import threading
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn.engine.parking.files import Files
from keyturn.engine.parking.store import Store
from keyturn.settings import ParkingSettings
from tests.support.appliance import eventually

BLOCK_BYTES = 64 << 10  # sixteen to the MiB
HOUR = 3600


class Parked(Store):
    """A prompt is text, with a block for each letter, whose bytes follow from its hash."""

    def __init__(self, folder, **budgets):
        keys = {tenant: tenant.encode() * 32 for tenant in "abcdef"}
        super().__init__(ParkingSettings(**budgets), BLOCK_BYTES, Files(folder, keys.get))

    def put(self, tenant, prompt, start=0, now=0):
        hashes = hashes_of(tenant, prompt)
        self.park(tenant, hashes, start, lambda part: content(hashes[part.start : part.stop]), now)

    def hits(self, tenant, prompt, start=0):
        hashes = hashes_of(tenant, prompt)
        blocks = self.fetch(self.find(hashes, start), lambda blocks: blocks).result(10)
        assert np.array_equal(blocks, content(hashes[start : start + len(blocks)]))
        return len(blocks)

    def paths(self):
        self.settle()
        return sorted(self.files.folder.glob("*"))


def hashes_of(tenant, prompt):
    return [hashlib.sha256(f"{tenant} {text}".encode()).digest() for text in accumulate(prompt)]


def content(hashes):
    data = b"".join(each * (BLOCK_BYTES // 32) for each in hashes)
    return np.frombuffer(data, np.uint8).reshape(-1, BLOCK_BYTES)


@pytest.fixture
def on_disk(tmp_path):
    with closing(Parked(tmp_path, ram_mib=0, disk_mib=8, tenant_mib=4)) as store:
        yield store


prompts = st.tuples(st.sampled_from(["", "s" * 5, "s" * 11]), st.text("xy", max_size=12))
requests = st.tuples(st.sampled_from("abc"), prompts.map("".join), st.sampled_from([0, 0, 3, 8]))
events = st.tuples(st.sampled_from(["put"] * 5 + ["hits", "wait", "forget", "lose"]), requests)


@settings(max_examples=60)
@given(st.integers(0, 2), st.integers(0, 2), st.lists(events, min_size=10, max_size=30))
def test_whatever_happens_hits_are_right_and_budgets_hold(ram, disk, story):
    budgets = {"ram_mib": ram, "disk_mib": max(disk, 2 - ram), "tenant_mib": 2, "keep_hours": 2}
    with tempfile.TemporaryDirectory() as folder, closing(Parked(Path(folder), **budgets)) as store:
        now, whole = 0, True
        for kind, (tenant, prompt, start) in story:
            if kind == "put":
                store.put(tenant, prompt, start, now)
                assert store.hits(tenant, prompt, start) == len(prompt[start:]) or not whole
            elif kind == "hits":
                store.hits(tenant, prompt, start)
            elif kind == "wait":
                store.expire(now := now + HOUR)
            elif kind == "forget":
                store.forget(tenant)
                assert store.hits(tenant, prompt) == 0
            elif paths := store.paths():
                paths[0].unlink()
                whole = False
            on_disk = sum(path.stat().st_size - 16 for path in store.paths())
            runs = [run for tenant in "abc" for run in store.ledger.keys_of(tenant)]
            assert sum(run.data.nbytes for run in runs if run.data is not None) <= ram << 20
            assert on_disk <= budgets["disk_mib"] << 20
        store.expire(now + 2 * HOUR)
        assert not store.paths() and not store._index._runs and not store.in_ram.size


@pytest.mark.parametrize("tenant_mib", [2, 8], ids=["capped", "control"])
def test_one_tenants_flood_flushes_nobody(tmp_path, tenant_mib):
    with closing(Parked(tmp_path, ram_mib=2, disk_mib=6, tenant_mib=tenant_mib)) as store:
        for tenant in "bcdef":
            store.put(tenant, "p" * 16)
        for number in range(20):
            store.put("a", f"{number:02}" * 8)
        assert [store.hits(tenant, "p" * 16) for tenant in "bcdef"] == [16 * (tenant_mib == 2)] * 5
        assert store.hits("a", "19" * 8) == 16


def test_nor_when_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(Files, "write", lambda *given: False)
    with closing(Parked(tmp_path, ram_mib=4, disk_mib=60)) as store:
        store.put("b", "p" * 16)
        for number in range(20):
            store.put("a", f"{number:02}" * 8)
        store.settle()
        assert (store.hits("b", "p" * 16), store.hits("a", "07" * 8)) == (16, 0)


def test_hung_reads_hold_up_no_revive_from_ram_and_keep_no_forgotten_block(tmp_path, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(Files, "read", lambda *given: not freed.wait(30))
    with closing(Parked(tmp_path, ram_mib=4, disk_mib=60)) as store:
        store.put("a", "p" * 32), store.put("b", "p"), store.settle()
        pieces = store.find(hashes_of("a", "p" * 32), 0)
        hung = [store.fetch(pieces, len) for _ in range(8)]
        assert store.hits("b", "p") == 1 and not any(fetch.done() for fetch in hung)
        store.forget("a")
        assert all(run.data is None for run, _ in pieces)
        freed.set()


def test_closing_in_mid_copy_leaves_no_thread_waiting(on_disk):
    freed = threading.Event()
    on_disk._copier.submit(freed.wait)
    on_disk.put("a", "p")
    fetch = on_disk.fetch(on_disk.find(hashes_of("a", "p"), 0), len)
    eventually(fetch.running)
    on_disk.close()
    freed.set()
    eventually(fetch.done)


def test_a_fetchs_memory_is_used_again_only_when_nothing_holds_it(on_disk):
    def fetch(tenant):
        on_disk.put(tenant, "ppp")
        pieces = on_disk.find(hashes_of(tenant, "ppp"), 0)
        return on_disk.fetch(pieces, lambda blocks: torch.from_numpy(blocks)[1:]).result()

    held, other = fetch("a"), fetch("b")
    assert np.array_equal(held, content(hashes_of("a", "ppp")[1:]))
    address = other.data_ptr()
    del other
    eventually(lambda: on_disk._reader._spare)
    assert fetch("c").data_ptr() == address


def test_a_context_over_the_tenants_budget_keeps_its_start(on_disk):
    on_disk.put("a", "p" * 100)
    assert on_disk.hits("a", "p" * 100) == 64


def test_files_show_neither_blocks_nor_their_tenant(on_disk):
    on_disk.put("a", "p")
    (path,), (block_hash,) = on_disk.paths(), hashes_of("a", "p")
    assert block_hash in content([block_hash]).tobytes() and block_hash not in path.read_bytes()
    (run,), into = on_disk.ledger.keys_of("a"), memoryview(bytearray(BLOCK_BYTES))
    assert [on_disk.files.read(tenant, run.file, into) for tenant in "ba"] == [False, True]


def in_its_place(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    "fault",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, BLOCK_BYTES),
        in_its_place(os.mkfifo),
        in_its_place(Path.mkdir),
        in_its_place(lambda path: path.symlink_to("/dev/zero")),
        in_its_place(lambda path: path.parent.rmdir()),
    ],
)
def test_anything_else_in_a_files_place_is_a_miss(on_disk, fault):
    on_disk.put("a", "p")
    fault(*on_disk.paths())
    assert on_disk.hits("a", "p") == 0
    on_disk.put("a", "p")
    on_disk.settle()
    assert on_disk.hits("a", "p") == 1


def test_a_full_disk_is_a_miss_with_one_warning_until_it_has_room(on_disk, caplog):
    with mock.patch.object(Path, "open", lambda path, mode: open("/dev/full", "wb")):  # noqa: PTH123
        on_disk.put("a", "p" * 20)
        on_disk.settle()
    assert on_disk.hits("a", "p" * 20) == 0 and caplog.text.count("cannot park on disk") == 1
    on_disk.put("a", "p" * 20)
    assert on_disk.paths() and on_disk.hits("a", "p" * 20) == 20


def test_a_stalled_disk_stops_parking_and_not_the_engine(on_disk, monkeypatch):
    freed, write = threading.Event(), Files.write
    monkeypatch.setattr("keyturn.engine.parking.store.BACKLOG_BYTES", 4 * BLOCK_BYTES)
    monkeypatch.setattr(Files, "write", lambda *given: freed.wait(30) and write(*given))
    for tenant in "abc":
        on_disk.put(tenant, "ppp")
    assert [on_disk.hits(tenant, "ppp") for tenant in "abc"] == [3, 3, 0]
    freed.set()


def test_an_earlier_engines_files_go_and_nothing_else(tmp_path, on_disk):
    on_disk.put("a", "p")
    (left,), other = on_disk.paths(), tmp_path / "notes"
    other.mkdir()
    with closing(Parked(tmp_path)) as later:
        later.settle()
    assert not left.parent.exists() and other.exists()
