"""Long random histories through the real scheduler, in a cache with no block to spare."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest

from keyturn.engine.parking.pages import Pages
from keyturn_policies.sharing import PRIVATE, WEEK, Member
from tests.support.caches import DAY, serving
from tests.support.tags import Stuck, Tagged, WrongBlock

pytestmark = pytest.mark.engine

READER, POOL = Member(pool=True), 3


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("engine"), "grouped-query") as served:
        store, block = served.store, served.store.block_bytes
        store.in_ram.total, store._disk, store._run_blocks = 60 * block, 200 * block, 5
        store.ledger.total, store.ledger.per_owner = 260 * block, 90 * block
        yield served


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


def test_waiting_readers_of_retired_prefixes_keep_their_hits_and_block_nobody(engine):
    def readers_hits(room):
        with tight(engine, room) as tagged:
            readers = []
            for token in range(4):
                engine.now += WEEK
                for _ in range(2):
                    tagged.abort(tagged.send(engine.tenant(sponsor=True), [token] * 385, 384))
                readers.append(tagged.send(engine.tenant(READER), [token] * 760))
            queue, fillers = engine.scheduler.waiting, engine.scheduler.prefixes.fillers
            ordered = sorted(queue, key=lambda request: request.request_id not in fillers)
            queue.clear(), queue.extend(ordered)  # as when readers are passed while they wait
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
