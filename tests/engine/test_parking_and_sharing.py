"""Parking and shared prefixes in the real vLLM, beside transformers."""

import os
import random
import threading
from contextlib import ExitStack
from itertools import count
from unittest import mock

import pytest

from keyturn.engine.parking.files import Files
from keyturn.engine.sharing.items import items_of
from keyturn.engine.sharing.prefixes import Prefixes
from keyturn.engine.ticket import Ticket
from keyturn.settings import ParkingSettings, SharingSettings
from keyturn_policies.sharing import PRIVATE, WEEK, Member, PoolRules, SharingPolicy
from tests.support.engines import Engine, engine_environment, running
from tests.support.models import DEEPSEEK, tiny_model

pytestmark = pytest.mark.engine

MODELS = {"grouped-query": {}, "latent": DEEPSEEK}
READER, DAY = Member(pool=True), WEEK / 7
grouped_query_only = pytest.mark.parametrize("started", ["grouped-query"], indirect=True)
names = (f"tenant {number}" for number in count())


class Served(Engine):
    """Its clock stands still until a test moves it."""

    now = 0

    def tenant(self, member=PRIVATE, sponsor=False):
        self.local.worker.load_key(name := next(names), os.urandom(32))
        return Ticket(name, Member(pool=True, sponsor=name) if sponsor else member)

    def send(self, ticket, prompt, eligible=0, **options):
        ticket = Ticket(ticket.handle, ticket.member, items_of(prompt[:eligible]))
        return self.generate((ticket, prompt), **options)[0]

    def hits(self, ticket, prompt, eligible=0):
        return self.send(ticket, prompt, eligible, max_tokens=1).num_cached_tokens

    def pool(self, prompt):
        for _ in range(2):
            self.hits(self.tenant(sponsor=True), [*prompt, 1], len(prompt))

    def settle(self):
        self.store.settle()
        while self.scheduler.has_requests() or self.core.batch_queue:
            self.core.step_fn()

    def clear_device(self):
        """As other tenants' traffic would, which also overwrites the blocks."""
        self.settle()
        pool = self.scheduler.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        for layer in self.runner.layers.values():
            layer.impl.cache(layer.kv_cache).pages[[block.block_id for block in blocks]] = 255
        pool.free_blocks(blocks)

    def parked_tokens(self, ticket):
        return 16 * self.store.ledger.held_by(ticket.handle) // self.store.block_bytes

    def pinned_tokens(self):
        self.settle()
        pool = self.scheduler.block_pool
        return 16 * (pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())

    def files(self, ticket):
        runs = self.store.ledger.keys_of(ticket.handle)
        return [self.store.files.folder / run.file.hex() for run in reversed(runs)]

    def open(self, budget=4, catalogue=()):
        prefixes = self.scheduler.prefixes
        self.settle()
        prefixes.retire(prefixes.policy.stop())
        published, prefixes.policy.catalogue = prefixes.policy.catalogue, ()
        prefixes.retire(published)
        prefixes.open(PoolRules(budget, per_sponsor=3), catalogue)


class Traffic:
    """Requests that overlap, stepped by hand. Leaving lets them all finish."""

    def __init__(self, engine):
        self.engine, self.llm = engine, engine.local.llm.llm_engine
        self.cached, self.results = {}, {}

    def send(self, ticket, prompt, eligible=0, max_tokens=1):
        ticket = Ticket(ticket.handle, ticket.member, items_of(prompt[:eligible]))
        options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 5}
        self.llm.add_request(
            name := next(names), *self.engine.local.prepare(ticket, prompt, **options)
        )
        return name

    def step(self, steps=1):
        for _ in range(steps):
            for result in self.llm.step():
                self.cached[result.request_id] = result.num_cached_tokens
                self.results[result.request_id] = result

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for _ in range(5000):
            if error[0] or not self.llm.has_unfinished_requests():
                return
            self.step()
        raise AssertionError("the queue is stuck")


@pytest.fixture(scope="module")
def environment():
    with engine_environment():
        yield


@pytest.fixture(scope="module", params=MODELS)
def started(request, environment, tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("tiny"), **MODELS[request.param])
    parking = ParkingSettings(ram_mib=16, disk_mib=64, folder=tmp_path_factory.mktemp("parked"))
    settings = {"max_context": 768, "max_batch_tokens": 200, "cache_mib": 1, "max_sequences": 4}
    with running(folder, parking=parking, sharing=SharingSettings(), **settings) as local:
        engine = Served(local, folder, 1e-3)
        engine.store = engine.scheduler.connector.store
        engine.core = local.llm.llm_engine.engine_core.engine_core
        engine.scheduler.connector.clock = lambda: engine.now
        yield engine


@pytest.fixture
def engine(started):
    started.open()
    yield started
    started.open()
    assert started.pinned_tokens() == 0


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
    pages = engine.scheduler.connector.pages
    with mock.patch.object(pages, "to_device", wraps=pages.to_device) as to_device:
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
    class Plain:
        def encrypt(self, nonce, data, associated):
            return bytes(data)

        def decrypt_into(self, nonce, data, associated, into):
            into[:] = data

    a, prompt = engine.tenant(), engine.prompt(97)
    with mock.patch.object(Files, "_cipher", lambda files, handle: Plain()):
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
    monkeypatch.setattr("keyturn.engine.parking.connector.FETCH_SECONDS", DAY)
    monkeypatch.setattr(Files, "read", lambda *arguments: not freed.wait(60))
    with Traffic(engine) as traffic:
        stalled, other = traffic.send(a, prompt), traffic.send(b, prompt)
        while other not in traffic.cached:
            traffic.step()
        assert stalled not in traffic.cached
        engine.now += DAY
    freed.set()
    assert traffic.cached[stalled] == 0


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


def test_a_pooled_prefix_is_right_held_once_and_not_parked(engine):
    template = engine.prompt(300)
    first, second, third = (engine.tenant(sponsor=True) for _ in range(3))
    senders = first, first, engine.tenant(READER), second
    assert [engine.hits(t, [*template, 1], 300) for t in senders] == [0, 288, 0, 0]
    assert engine.pinned_tokens() == 256

    engine.clear_device()
    readers = [engine.tenant(READER), engine.tenant(READER), third]
    outsiders = [engine.tenant(), engine.tenant(Member(catalogue=True))]
    prompts = [template + engine.prompt(40) for _ in range(5)]
    results = engine.generate(*zip(readers + outsiders, prompts, strict=True))
    assert [result.num_cached_tokens for result in results] == [256] * 3 + [0] * 2
    assert engine.is_right(*results) and engine.pinned_tokens() == 256
    assert engine.parked_tokens(readers[0]) == 336 - 256

    engine.clear_device()
    revived, whole = engine.send(readers[0], prompts[0]), engine.send(readers[1], template[:256])
    assert (revived.num_cached_tokens, whole.num_cached_tokens) == (336, 240)
    assert engine.is_right(revived, whole)
    assert engine.hits(readers[1], prompts[0]) == 288  # its own 32 tokens, and none of the other's


def test_control_shared_blocks_do_not_open_under_the_readers_key(engine):
    engine.pool(template := engine.prompt(128))
    with mock.patch.object(engine.runner.keys, "shared_tokens", lambda rows: [0] * len(rows)):
        result = engine.send(engine.tenant(READER), template + engine.prompt(5))
    assert result.num_cached_tokens == 128 and not engine.is_right(result)


@grouped_query_only
def test_the_catalogue_is_there_from_the_start_and_the_pool_builds_on_it(engine):
    published, tail = engine.prompt(128), engine.prompt(128)
    engine.open(catalogue=[published])
    pinned, prompt = Member(catalogue=True), [*published, *tail, 1]
    results = [engine.send(engine.tenant(member), prompt) for member in (pinned, PRIVATE, READER)]
    assert [r.num_cached_tokens for r in results] == [128, 0, 0] and engine.is_right(*results)
    engine.pool(published + tail)
    assert [engine.hits(engine.tenant(member), prompt) for member in (pinned, READER)] == [128, 256]
    assert engine.pinned_tokens() == 256
    engine.now += WEEK
    assert [engine.hits(engine.tenant(member), prompt) for member in (pinned, READER)] == [128, 0]


@grouped_query_only
def test_only_eligible_text_is_pooled(engine):
    prompt = engine.prompt(300)
    for _ in range(2):
        engine.hits(engine.tenant(sponsor=True), prompt, eligible=255)
    assert engine.hits(engine.tenant(READER), prompt) == 128


@grouped_query_only
def test_a_stop_empties_the_pool_at_once_and_spares_running_readers(engine):
    engine.pool(template := engine.prompt(128))
    prompt = template + engine.prompt(5)
    with Traffic(engine) as traffic:
        reading = traffic.send(engine.tenant(READER), prompt, max_tokens=8)
        traffic.step(3)
        engine.local.worker.set_pooling(False)
        late = traffic.send(engine.tenant(READER), prompt)
    assert (traffic.cached[reading], traffic.cached[late]) == (128, 0)
    assert engine.is_right(traffic.results[reading])
    for pooling, hits in ((False, 0), (True, 128)):
        engine.local.worker.set_pooling(pooling)
        engine.pool(template)
        assert engine.hits(engine.tenant(READER), prompt) == hits


@grouped_query_only
@pytest.mark.parametrize("letting_go", [True, False], ids=["as shipped", "control"])
def test_waiting_readers_of_retired_prefixes_cannot_block_the_queue(engine, letting_go):
    """They all arrive before the first step, and hold more than the cache has."""
    with Traffic(engine) as traffic, ExitStack() as patches:
        readers = []
        for _ in range(7):
            prompt = engine.prompt(390)
            for _ in range(2):
                sponsor = traffic.send(engine.tenant(sponsor=True), prompt, eligible=384)
                traffic.llm.abort_request([sponsor])
            readers.append(traffic.send(engine.tenant(READER), prompt))
        # Fillers first, as when readers lose their places by waiting for them.
        queue = engine.scheduler.waiting
        fillers = [
            request for request in queue if request.request_id in engine.scheduler.prefixes.fillers
        ]
        queue.remove_requests(fillers)
        queue.extendleft(reversed(fillers))
        if not letting_go:
            patches.enter_context(mock.patch.object(Prefixes, "let_go_of_retired"))
        traffic.step(80)
        assert (len(traffic.cached) == len(readers)) == letting_go
    assert traffic.cached[readers[-1]] == 384
    assert engine.is_right(*traffic.results.values())


def story(seed):
    """Sponsors' and readers' requests, some of them long or cancelled, among a target's."""
    draw = random.Random(seed)
    for _ in range(45):
        who = draw.choices(["sponsor", "reader", "target"], [5, 3, 3])[0]
        yield (
            draw.choice([0, 0, 0, 0, DAY, 2 * DAY, 3 * DAY]),
            draw.choice([0, 0, 1, 2]),
            f"{who} {draw.randrange(3)}",
            (draw.randrange(4), draw.randrange(2)),
            draw.choice([1, 1, 6, None]),
        )


def others_see(engine, seed, with_target):
    """Each request has a key of its own, so that all that it hits is the pool's."""
    engine.open(budget=3)
    seen, met = [], set()
    with Traffic(engine) as traffic:
        for wait, steps, sender, (head, tail), max_tokens in story(seed):
            engine.now += wait
            traffic.step(steps)
            if sender.startswith("target") and not with_target:
                continue
            member = Member(pool=True, sponsor=sender if "sponsor" in sender else None)
            prompt = [10 + head] * 128 + [20 + tail] * 128 + [30] * 3
            name = traffic.send(engine.tenant(member), prompt, 256, max_tokens or 1)
            if max_tokens is None:
                traffic.llm.abort_request([name])
            elif not sender.startswith("target"):
                seen.append(name)
            prefixes = engine.scheduler.prefixes
            running = [prefixes._readings.get(r.request_id) for r in engine.scheduler.running]
            if any(prefix.retired for reading in running if reading for prefix in reading.chain):
                met.add("a reader in flight as its lease ends")
            if prefixes.policy.size == 3:
                met.add("a full pool")
    assert engine.is_right(*traffic.results.values())
    return [traffic.cached[name] for name in seen], met


@grouped_query_only
def test_others_see_the_same_pool_with_and_without_a_non_sponsor(engine):
    met, counts = set(), set()
    for seed in range(3):
        (seen, happened), (alone, _) = (others_see(engine, seed, sent) for sent in (True, False))
        assert seen == alone
        met, counts = met | happened, counts | set(seen)
    assert len(met) == 2 and counts == {0, 128, 256}


@grouped_query_only
def test_control_if_a_read_renews_a_lease_others_see_it(engine, monkeypatch):
    serve = SharingPolicy.serve

    def renewing(policy, member, items, eligible, now):
        served = serve(policy, member, items, eligible, now)
        policy._leases.keep(None, items[: served.hits], now)
        return served

    monkeypatch.setattr(SharingPolicy, "serve", renewing)
    assert any(
        others_see(engine, seed, True)[0] != others_see(engine, seed, False)[0] for seed in range(3)
    )
