"""The catalogue and the pool in the real vLLM, beside transformers."""

import random
from itertools import count, islice
from unittest import mock

import pytest

from keyturn_policies.sharing import PRIVATE, WEEK, Member, PoolRules, SharingPolicy
from tests.support.caches import DAY, MODELS, Traffic, serving

pytestmark = pytest.mark.engine

grouped_query_only = pytest.mark.parametrize("started", ["grouped-query"], indirect=True)
READER = Member(pool=True)


@pytest.fixture(scope="module", params=MODELS)
def started(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("engine"), request.param) as served:
        yield served


@pytest.fixture
def engine(started):
    started.open()
    yield started
    started.open()
    assert started.pinned_tokens() == 0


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


def story(seed):
    """Time and steps that pass, a sender, its two items, and its tokens or a cancelling."""
    draw = random.Random(seed)
    for _ in range(20):
        who = draw.choices(["sponsor", "reader", "target"], [5, 3, 2])[0]
        sender, head = f"{who} {draw.randrange(3)}", draw.randrange(3)
        member = Member(pool=True, sponsor=sender if who == "sponsor" else None)
        passing = draw.choice([0, 0, 0, 4 * DAY]), draw.choice([0, 0, 1, 2])
        yield (
            *passing,
            who,
            member,
            [(head,), (head, draw.randrange(2))],
            draw.choice([1, 1, 4, None]),
        )


def renewing_on_reads(policy, member, items, eligible, now, serve=SharingPolicy.serve):
    served = serve(policy, member, items, eligible, now)
    policy._leases.keep(None, items[: served.hits], now)
    return served


def telling_seeds():
    """Steps are slow, so only stories in which a leaky pool would give the target away are run."""

    def seen(seed, with_target):
        policy, now = SharingPolicy(PoolRules(3, 3)), 0
        for wait, _, who, member, items, max_tokens in story(seed):
            now += wait
            if with_target or who != "target":
                hits = renewing_on_reads(policy, member, items, 2, now).hits
                yield from [hits] if max_tokens and who != "target" else []

    return (seed for seed in count() if list(seen(seed, True)) != list(seen(seed, False)))


def others_see(engine, seed, with_target, met):
    """Each request has a key of its own, so that all that it hits is the pool's."""
    engine.open(budget=3, room=3)
    seen, prefixes = [], engine.scheduler.prefixes
    with Traffic(engine) as traffic:
        for wait, steps, who, member, (_, (head, tail)), max_tokens in story(seed):
            engine.now += wait
            traffic.step(steps)
            if who == "target" and not with_target:
                continue
            prompt = [10 + head] * 128 + [20 + tail] * 128 + [30] * 3
            name = traffic.send(engine.tenant(member), prompt, 256, max_tokens or 1)
            if max_tokens is None:
                traffic.llm.abort_request([name])
            elif who != "target":
                seen.append(name)
            running = [prefixes._readings.get(r.request_id) for r in engine.scheduler.running]
            read = {prefix for reading in running if reading for prefix in reading.chain}
            if read - set(prefixes._held.values()):
                met.add("a reader in flight as its lease ends" if wait else "or as it is evicted")
            if prefixes.policy.size == 3:
                met.add("a full pool")
    assert engine.is_right(*traffic.results.values())
    return [traffic.cached[name] for name in seen]


@grouped_query_only
def test_others_see_the_same_pool_with_and_without_a_non_sponsor(engine):
    met, counts = set(), set()
    for seed in islice(telling_seeds(), 3):
        seen = others_see(engine, seed, True, met)
        assert seen == others_see(engine, seed, False, met)
        counts |= set(seen)
    assert met >= {"a reader in flight as its lease ends", "a full pool"}
    assert counts == {0, 128, 256}


@grouped_query_only
def test_control_if_a_read_renews_a_lease_others_see_it(engine, monkeypatch):
    monkeypatch.setattr(SharingPolicy, "serve", renewing_on_reads)
    seed = next(telling_seeds())
    assert others_see(engine, seed, True, set()) != others_see(engine, seed, False, set())
