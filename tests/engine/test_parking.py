"""Parking in the real vLLM, beside transformers."""

import threading
from unittest import mock

import pytest

from keyturn.engine.parking.files import Files
from tests.support.caches import DAY, MODELS, NoCipher, Traffic, serving

pytestmark = pytest.mark.engine

grouped_query_only = pytest.mark.parametrize("engine", ["grouped-query"], indirect=True)


@pytest.fixture(scope="module", params=MODELS)
def engine(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("engine"), request.param) as served:
        yield served


@pytest.fixture
def on_disk(engine, monkeypatch):
    monkeypatch.setattr(engine.store.in_ram, "total", 0)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_revived_conversation_is_right_and_its_tenants_alone(engine, tier, request):
    if tier == "disk":
        request.getfixturevalue("on_disk")
    a, b, prompt = engine.tenant(), engine.tenant(), engine.prompt(100)
    engine.hits(a, prompt)
    engine.hits(a, prompt := prompt + engine.prompt(70))
    engine.clear_device()
    assert engine.hits(b, prompt) == 0
    revivals = engine.scheduler.connector._revivals
    with mock.patch.object(revivals, "_to_device", wraps=revivals._to_device) as to_device:
        revived = engine.send(a, prompt + engine.prompt(9))
    assert revived.num_cached_tokens == 160 and engine.is_right(revived)
    assert to_device.call_count == 1
    assert all(bool(run.file) == (tier == "disk") for run in engine.store.ledger.keys_of(a.handle))


def test_a_revive_goes_on_from_what_the_device_still_has_and_serves_every_choice(engine):
    a, prompt = engine.tenant(), engine.prompt(100)
    engine.hits(a, prompt)
    engine.clear_device()
    assert engine.hits(a, prompt[:40]) == 32
    results = engine.generate(*[(a, prompt)] * 3)
    assert [r.num_cached_tokens for r in results] == [96] * 3 and engine.is_right(*results)


def damage(path, other):
    data = path.read_bytes()
    path.write_bytes(data[:99] + bytes([data[99] ^ 64]) + data[100:])


FAULTS = {
    "damaged": damage,
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "missing": lambda path, other: path.unlink(),
}


@grouped_query_only
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_a_miss_from_there_on_and_is_parked_anew(engine, on_disk, fault):
    a, prompt = engine.tenant(), engine.prompt(97)
    engine.hits(a, prompt[:49]), engine.hits(a, prompt)
    engine.clear_device()
    first, second = engine.files(a)
    FAULTS[fault](second, first)
    result = engine.send(a, prompt)
    assert result.num_cached_tokens == 48 and engine.is_right(result)
    engine.clear_device()
    assert engine.hits(a, prompt) == 96


@grouped_query_only
def test_control_without_authentication_a_swapped_file_is_a_wrong_answer(engine, on_disk):
    a, prompt = engine.tenant(), engine.prompt(97)
    with mock.patch.object(Files, "_cipher", lambda files, handle: NoCipher()):
        engine.hits(a, prompt[:49]), engine.hits(a, prompt)
        engine.clear_device()
        FAULTS["swapped"](*reversed(engine.files(a)))
        result = engine.send(a, prompt)
    assert result.num_cached_tokens == 96 and not engine.is_right(result)


@grouped_query_only
def test_a_stalled_disk_holds_up_nobody_and_ends_as_a_miss(engine, on_disk, monkeypatch):
    a, b, prompt, freed = engine.tenant(), engine.tenant(), engine.prompt(50), threading.Event()
    engine.hits(a, prompt)
    engine.clear_device()
    monkeypatch.setattr(Files, "read", lambda *arguments: not freed.wait(60))
    with Traffic(engine) as traffic:
        stalled, other = traffic.send(a, prompt), traffic.send(b, prompt)
        while other not in traffic.cached:
            traffic.step()
        assert stalled not in traffic.cached
        engine.now += DAY
    assert traffic.cached[stalled] == 0
    engine.clear_device()
    assert engine.hits(b, prompt) == 0  # and at once, since the clock stands still
    freed.set()


@grouped_query_only
def test_a_dropped_key_takes_its_parked_blocks_along(engine, on_disk):
    a, prompt = engine.tenant(), engine.prompt(50)
    engine.hits(a, prompt)
    engine.settle()
    ((path,), (run,)) = engine.files(a), engine.store.ledger.keys_of(a.handle)
    kept, into = path.read_bytes(), memoryview(bytearray(run.stored * engine.store.block_bytes))
    assert engine.store.files.read(a.handle, run.file, into)
    engine.local.worker.drop_key(a.handle)
    engine.settle()
    assert engine.parked_tokens(a) == 0 and not path.exists()
    path.write_bytes(kept)  # the host kept a copy
    assert not engine.store.files.read(a.handle, run.file, into)


@grouped_query_only
def test_nothing_outlasts_the_retention_time_on_the_device_or_parked(engine):
    a, start = engine.tenant(), engine.prompt(32)
    old, new = start + engine.prompt(33), start + engine.prompt(33)
    engine.hits(a, old)
    engine.now += 6 * DAY
    assert engine.hits(a, new) == 32
    engine.now += 2 * DAY
    engine.settle()
    engine.local.worker.expire()
    assert engine.parked_tokens(a) == 64
    assert [engine.hits(a, prompt) for prompt in (new, old)] == [64, 32]
