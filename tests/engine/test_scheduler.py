"""Long random histories through the real scheduler, in a cache with no block to spare."""

import gc
import random
import socket
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from keyturn.engine.grammars.matcher import STARTED, Matcher
from keyturn.engine.grammars.spec import ARGUMENT, Spec
from keyturn.engine.parking.pages import Pages
from keyturn.engine.parking.revivals import Revivals
from keyturn_policies.sharing import PRIVATE, WEEK, Member
from tests.support.caches import DAY, Traffic, serving
from tests.support.tags import Stuck, Tagged, WrongBlock

pytestmark = pytest.mark.engine

READER, POOL = Member(pool=True), 3
GRAMMAR = {ARGUMENT: Spec("start: /.*/", []).dumps()}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("engine"), "grouped-query") as served:
        store, block = served.store, served.store.block_bytes
        store.in_ram.total, store._disk, store._run_blocks = 60 * block, 200 * block, 5
        store.ledger.total, store.ledger.per_owner = 260 * block, 90 * block
        yield served


@pytest.fixture
def one_slot(engine, monkeypatch):
    queue = engine.scheduler.queue
    monkeypatch.setattr(queue, "capacity", replace(queue.capacity, sequences=1))


@contextmanager
def tight(engine, room=POOL):
    """The pool and the longest request fill the cache."""
    engine.open(POOL, room=room)
    blocks, tagged = engine.scheduler.block_pool, Tagged(engine)
    taken = blocks.get_new_blocks(blocks.get_num_free_blocks() - (POOL * 128 + 768) // 16)
    try:
        yield tagged
        tagged.drain()
    finally:
        tagged.abandon()
        blocks.free_blocks(taken)
        engine.open()
    assert engine.pinned_tokens() == 0


def live(engine, seed, with_target=True):
    """Gives what the others' requests that were not cancelled read from the pool."""
    draw, sent, seen = random.Random(seed), [], []
    others = [engine.tenant(sponsor=True) for _ in range(4)]
    others += [engine.tenant(member) for member in (READER, READER, PRIVATE)]
    target = engine.tenant(READER)
    with tight(engine) as tagged:
        for _ in range(120):
            kind = draw.choices(
                ["send", "step", "abort", "wait", "stop", "lose"], [45, 35, 8, 4, 1, 2]
            )
            match kind[0]:
                case "send":
                    head = [t for _ in range(draw.randrange(4)) for t in [draw.randrange(2)] * 128]
                    tail = [20 + draw.randrange(2)] * draw.choice([1, 16, 17, 64, 250])
                    ticket, length = draw.choice([target] * 3 + others), draw.choice([1, 5, 100])
                    cancelled = draw.random() < 0.2
                    if with_target or ticket is not target:
                        name = tagged.send(ticket, head + tail, len(head), length)
                        (sent if cancelled else [] if ticket is target else seen).append(name)
                case "step":
                    tagged.step(draw.choice([1, 1, 3, 40]))
                case "abort":
                    while sent:
                        tagged.abort(sent.pop())
                case "wait":
                    engine.now += 4 * DAY
                case "stop":
                    engine.local.worker.set_pooling(False), engine.local.worker.set_pooling(True)
                case "lose":
                    for path in list(engine.store.files.folder.glob("*"))[:2]:
                        path.unlink(missing_ok=True)
    return [tagged.shared[name] for name in seen], tagged.counts


def test_every_read_is_right_and_a_non_sponsor_changes_nobodys_share_of_the_pool(engine):
    happened = set()
    for seed in range(8):
        seen, counts = live(engine, seed)
        assert seen == live(engine, seed, with_target=False)[0]
        happened |= set(+counts)
    assert happened == {"preempted", "revived", "filled", "shared"}


def test_control_the_tags_notice_a_lost_load(engine):
    with mock.patch.object(Pages, "place"), pytest.raises(WrongBlock):
        for seed in range(8):
            live(engine, seed)


def test_waiting_readers_of_retired_prefixes_keep_their_hits_and_block_nobody(engine, one_slot):
    def readers_hits(room):
        with tight(engine, room) as tagged:
            readers = []
            for token in range(4):
                engine.now += WEEK
                for _ in range(2):
                    tagged.abort(tagged.send(engine.tenant(sponsor=True), [token] * 385, 384))
                readers.append(tagged.send(engine.tenant(READER), [token] * 760))
            for reader in readers:  # as when they are passed while they wait
                engine.scheduler.queue.charge(engine.scheduler._jobs[reader], 10_000, 0)
            tagged.drain(patience=300)
        return [tagged.cached[name] for name in readers]

    assert readers_hits(room=POOL) == [384] * 4
    with pytest.raises(Stuck):  # control: with no limit on what is pinned
        readers_hits(room=99)


def test_small_revives_do_not_keep_a_large_one_waiting(engine, monkeypatch):
    monkeypatch.setattr(
        "keyturn.engine.parking.revivals.STAGING_BYTES", 37 * engine.store.block_bytes
    )
    large, small, tagged = engine.tenant(), [engine.tenant() for _ in range(30)], Tagged(engine)
    for ticket, length in [(large, 600), *((ticket, 20) for ticket in small)]:
        tagged.send(ticket, [9] * length)
    tagged.drain()
    engine.clear_device()

    tagged.send(small.pop(), [9] * 20)
    waiting = tagged.send(large, [9] * 600)
    while waiting not in tagged.cached and small:
        tagged.send(small.pop(), [9] * 20)
        tagged.step()
        for fetch in engine.scheduler.connector._revivals._fetches.values():
            fetch.staged.result()
    tagged.drain()
    assert len(small) > 20 and tagged.cached[waiting] == 592


def test_a_revive_that_has_lost_its_place_holds_up_no_other(engine, one_slot, monkeypatch):
    monkeypatch.setattr("keyturn.engine.parking.revivals.STAGING_BYTES", 1)
    passed, passing = engine.tenant(), engine.tenant()

    def hits():
        with tight(engine) as tagged:
            for ticket in passed, passing:
                tagged.send(ticket, [9] * 40)
            tagged.drain()
            engine.clear_device()
            first = tagged.send(passed, [9] * 40)
            tagged.step()
            second = tagged.send(passing, [9] * 40)
            engine.scheduler.queue.charge(engine.scheduler._jobs[first], 1, 0)
            tagged.drain(patience=300)
        return tagged.cached[first], tagged.cached[second]

    assert hits() == (32, 32)
    with mock.patch.object(Revivals, "next_step"), pytest.raises(Stuck):
        hits()


def test_a_plan_caps_what_is_parked(engine):
    free, capped = engine.tenant(), replace(engine.tenant(), parked_mib=0)
    for ticket in free, capped:
        engine.hits(ticket, [9] * 100)
    assert [engine.parked_tokens(ticket) for ticket in (free, capped)] == [96, 0]


@contextmanager
def first_come_first_served():
    """vLLM's own queue."""
    from keyturn.engine.fair_queue import FairScheduler
    from keyturn.engine.scheduler import Scheduler

    Scheduler.__bases__ = FairScheduler.__bases__
    try:
        yield
    finally:
        Scheduler.__bases__ = (FairScheduler,)


@pytest.mark.parametrize(
    "hog", [[(20, 300)] * 40, [(400, 300)] * 3, [(760, 1)] * 8], ids=["slots", "cache", "prefills"]
)
def test_a_newcomer_is_not_kept_waiting(engine, hog):
    def steps_to_answer():
        with tight(engine) as tagged:
            busy = engine.tenant()
            for number, (prompt, answer) in enumerate(hog):
                tagged.send(busy, [number] * prompt, max_tokens=answer)
            tagged.step(12)
            mine, steps = tagged.send(engine.tenant(), [1] * 350, max_tokens=5), 0
            while mine in engine.scheduler.requests:
                tagged.step()
                steps += 1
            tagged.abandon()
        return steps

    assert steps_to_answer() <= 15
    with first_come_first_served():
        assert steps_to_answer() > 20


def test_weights_divide_a_busy_engine_and_hits_are_charged_like_misses(engine):
    heavy, light, warm = replace(engine.tenant(), weight=2), engine.tenant(), engine.tenant()
    with tight(engine) as tagged:
        sent = {
            tagged.send(ticket, [0 if ticket is warm else number] * 40, max_tokens=5): ticket.handle
            for number in range(100)
            for ticket in (heavy, light, warm)
        }
        tagged.step(200)
        done = Counter(sent[name] for name in sent if name not in engine.scheduler.requests)
    assert done[heavy.handle] / done[light.handle] == pytest.approx(2, abs=0.2)
    assert done[warm.handle] == pytest.approx(done[light.handle], abs=2)
    assert sum(tagged.cached[name] > 0 for name in sent) >= 95


def test_paused_and_displaced_requests_answer_as_if_alone(engine):
    burst = engine.tenant()
    with Traffic(engine) as traffic:
        sent = [traffic.send(burst, engine.prompt(20), max_tokens=12) for _ in range(6)]
        traffic.step(4)
        sent += [traffic.send(engine.tenant(), engine.prompt(150), max_tokens=6) for _ in range(2)]
        traffic.step(3)
        assert sum(each.num_preemptions for each in engine.scheduler.requests.values()) == 2
    assert engine.is_right(*(traffic.results[name] for name in sent))


def test_a_rotation_keeps_a_tenants_place_in_the_queue(engine):
    def lines(**named):
        with tight(engine) as tagged:
            for _ in range(2):
                tagged.send(replace(engine.tenant(), **named), [9])
            return len(engine.scheduler.queue._active)

    assert (lines(tenant="one"), lines()) == (1, 2)


def test_cancelled_requests_do_not_pile_up_behind_one_that_waits_for_a_matcher(engine, one_slot):
    ticket = engine.tenant()
    with tight(engine) as tagged:
        tagged.send(ticket, [9], max_tokens=500)
        sent = [tagged.send(ticket, [9], **GRAMMAR) for _ in range(7)]
        kept, cancelled = [weakref.ref(engine.scheduler.requests[name]) for name in sent[-2:]]
        tagged.step(2)
        tagged.abort(sent[-1])
        tagged.step(2)
        gc.collect()
        assert kept() and not cancelled() and len(engine.scheduler._matchers) == 4
        tagged.abandon()


def test_a_step_waits_once_for_all_of_a_tenants_stalled_matchers(engine, monkeypatch):
    monkeypatch.setattr("keyturn.engine.grammars.scheduler.WAIT_SECONDS", 0.05)
    scheduler, waits = engine.scheduler, []

    def stalled(wait=0):
        waits.append(wait), time.sleep(wait)

    def waited(tickets):
        monkeypatch.setattr(scheduler._nursery, "match", lambda *_: mock.Mock(refusal=None))
        with tight(engine) as tagged:
            names = [tagged.send(ticket, [9], **GRAMMAR) for ticket in tickets]
            tagged.step()
            for _, matcher in scheduler._matchers.values():
                matcher.has_answered, matcher.mask = stalled, None
            waits.clear()
            scheduler.get_grammar_bitmask(mock.Mock(num_scheduled_tokens=dict.fromkeys(names)))
            tagged.abandon()
        return sum(waits)

    assert waited([engine.tenant()] * 3) == pytest.approx(0.05)
    assert waited([engine.tenant() for _ in range(3)]) == pytest.approx(0.15)  # the control


@pytest.mark.parametrize(("limit", "held"), [(6, [3, 1, 1, 1]), (999, [4] * 5)])
def test_all_tenants_together_have_only_so_many_matchers(
    engine, one_slot, monkeypatch, limit, held
):
    monkeypatch.setattr("keyturn.engine.grammars.scheduler.ALL_AHEAD", limit)
    ready = {"refusal": None, "mask": b"\xff"}
    monkeypatch.setattr(engine.scheduler._nursery, "match", lambda *_: mock.Mock(**ready))
    with tight(engine) as tagged:
        sent = [
            tagged.send(ticket, [9], **GRAMMAR)
            for ticket in [engine.tenant() for _ in range(5)]
            for _ in range(5)
        ]
        tagged.step()
        assert [*Counter(who for who, _ in engine.scheduler._matchers.values()).values()] == held
    assert tagged.cached.keys() == set(sent)


def test_a_matcher_that_cannot_start_is_no_fault_of_the_request(engine, monkeypatch):
    from vllm.entrypoints.serve import create_error_response

    def status(match):
        monkeypatch.setattr(scheduler._nursery, "match", match)
        with tight(engine) as tagged:
            tagged.send(engine.tenant(), [9], **GRAMMAR)
            while scheduler.requests:
                planned = scheduler.schedule()
                clients = scheduler.update_from_output(planned, tagged._execute(planned)[0])
        return create_error_response(clients[0].outputs[0].error.to_exception()).error.code

    def ending_after(*messages):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            for message in messages:
                theirs.send(message)
        return lambda *_: Matcher(ours, 32)

    scheduler = engine.scheduler
    assert status(mock.Mock(side_effect=OSError)) == status(ending_after()) == 503
    assert status(ending_after(STARTED)) == 400  # the control
