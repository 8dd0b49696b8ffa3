from dataclasses import replace
from math import inf
from random import Random
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from keyturn_attestation.claims import Sharing
from keyturn_policies.ledger import Ledger
from keyturn_policies.sharing import Member, PoolRules, SharingPolicy, is_sponsor
from tests.support.leaky_pools import LEAKY

SPONSORS = ANN, BEN, CAT = [Member(True, True, name) for name in ("ann", "ben", "cat")]
READER, PINNED, PRIVATE = Member(pool=True), Member(catalogue=True), Member()
CATALOGUE = {"c", "cc"}
PROMPTS = "a", "aa", "aaa", "ab", "b", "bb", "ccc", "d"


def items(prompt):
    """A letter is 128 tokens, and an item stands for all before it too."""
    return [prompt[: end + 1] for end in range(len(prompt))]


def send(policy, member, prompt, now=0, eligible=99):
    return policy.serve(member, items(prompt), eligible, now)


def pooled(policy):
    return {item for prompt in PROMPTS for item in items(prompt) if item in policy._leases}


class Request(NamedTuple):
    member: Member
    prompt: str
    now: int
    eligible: int
    from_target: bool


@st.composite
def histories(draw):
    """Long, so that the pool fills and leases end, and in whole seconds, so that times tie."""
    random, now, history = Random(draw(st.integers(0, 1 << 32))), 0, []
    for _ in range(draw(st.sampled_from([150, 40, 10]))):
        now += random.choice([0, 0, 0, 1, 1, 3])
        from_target = random.random() < 0.4
        others = [READER] * 3 + [PINNED, PRIVATE]
        member = random.choice(others if from_target else others + SPONSORS * 3)
        eligible = random.choice([0, 1, 2, 3, 3, 3])
        history.append(Request(member, random.choice(PROMPTS), now, eligible, from_target))
    return history


rules = st.builds(
    PoolRules,
    budget=st.sampled_from([3, 2, 5, 1, 0, inf]),
    per_sponsor=st.sampled_from([2, 1, inf]),
    floor=st.sampled_from([2, 1, 3]),
    lease=st.sampled_from([20, 6, 2, inf]),
)


def view(policy, history):
    """All that the others see. What enters or leaves at a target's request shows at their next."""
    seen, admitted, retired = [], [], []
    for request in history:
        served = send(policy, *request[:4])
        admitted += [items(request.prompt)[place] for place in served.admitted]
        retired += served.retired
        if not request.from_target:
            seen.append((served.hits, admitted, retired, policy.size))
            admitted, retired = [], []
    return seen


def independence(policy):
    @settings(max_examples=200, phases=[Phase.generate], report_multiple_bugs=False)
    @given(rules, histories())
    def check(rules, history):
        without = [request for request in history if not request.from_target]
        assert view(policy(rules, CATALOGUE), history) == view(policy(rules, CATALOGUE), without)

    return check


def test_others_see_the_same_with_and_without_a_non_sponsors_requests():
    independence(SharingPolicy)()


@pytest.mark.parametrize("policy", LEAKY)
def test_that_check_catches_a_pool_that_readers_change(policy):
    with pytest.raises(AssertionError):
        independence(policy)()


@given(rules, histories())
def test_calling_expire_changes_no_answer(rules, history):
    plain, swept = SharingPolicy(rules), SharingPolicy(rules)
    for member, prompt, now, eligible, _ in history:
        early = swept.expire(now - 0.5) + swept.expire(now)
        served = send(swept, member, prompt, now, eligible)
        whole = served._replace(retired=[*early, *served.retired])
        assert whole == send(plain, member, prompt, now, eligible)


@given(rules, histories())
def test_answers_describe_a_pool_that_keeps_its_rules(rules, history):
    """The pool is rebuilt from the answers alone, as the engine does."""
    policy, payers, offers = SharingPolicy(rules, CATALOGUE), {}, {}

    def backers(item, now):
        return sum(offers.get((each, item), -inf) + rules.lease > now for each in SPONSORS)

    for member, prompt, now, eligible, _ in history:
        chain = items(prompt)
        live = {item for item in payers if backers(item, now)}
        readable = (live if member.pool else set()) | (CATALOGUE if member.catalogue else set())
        served = send(policy, member, prompt, now, eligible)
        assert served.hits == len(readable.intersection(chain))

        offers |= {(member, item): now for item in chain[:eligible]}
        for item in served.retired:
            del payers[item]
        for place in served.admitted:
            assert place < eligible
            assert chain[place] not in payers
            assert backers(chain[place], now) >= rules.floor
            payers[chain[place]] = member

        assert set(payers) == pooled(policy)
        assert len(payers) == policy.size <= rules.budget
        assert all(list(payers.values()).count(each) <= rules.per_sponsor for each in SPONSORS)
        assert all(parent in payers for item in payers for parent in items(item))
        assert all(backers(item, now) for item in payers)


@given(histories(), st.integers(1, 3))
def test_an_unlimited_pool_admits_all_that_enough_sponsors_offered(history, floor):
    policy, senders = SharingPolicy(PoolRules(floor=floor, lease=inf)), {}
    for member, prompt, now, eligible, _ in history:
        send(policy, member, prompt, now, eligible)
        for item in items(prompt)[:eligible] if member.sponsor else ():
            senders.setdefault(item, set()).add(member)
        assert pooled(policy) == {item for item in senders if len(senders[item]) >= floor}


def test_an_entry_needs_two_distinct_sponsors_and_lasts_a_week():
    policy, week = SharingPolicy(PoolRules()), 7 * 86_400
    for member in ANN, ANN, READER, ANN:
        assert not send(policy, member, "aaa").admitted
    assert send(policy, BEN, "aab") == (0, range(2), [])
    assert send(policy, READER, "aaa", week - 1).hits == 2
    assert send(policy, READER, "aaa", week) == (0, range(0), ["aa", "a"])


def test_an_item_that_one_request_repeats_is_one_vote():
    policy = SharingPolicy(PoolRules())
    assert not policy.serve(ANN, ["x", "x"], 2, 0).admitted
    assert policy.serve(BEN, ["x"], 1, 0).admitted


def test_a_full_pool_drops_the_end_of_what_sponsors_sent_least_recently():
    policy = SharingPolicy(PoolRules(budget=3, floor=1))
    for prompt in "b", "aa", "b":
        send(policy, ANN, prompt)
    assert send(policy, ANN, "d").retired == ["aa"]


@given(st.lists(st.tuples(st.sampled_from(SPONSORS), st.text("abc", min_size=1, max_size=12))))
def test_votes_are_bounded_and_lapse(requests):
    policy = SharingPolicy(PoolRules(per_sponsor=1, lease=5))
    for member, prompt in requests:
        send(policy, member, prompt)
        assert policy._votes.held_by(member.sponsor) <= policy.VOTES_PER_ENTRY
        assert policy._support.total() == policy._votes.size >= len(policy._support)
    policy.expire(5)
    assert (policy._votes.size, len(policy._support), policy.size) == (0, 0, 0)


def test_a_flood_of_votes_costs_only_its_senders_own():
    policy = SharingPolicy(PoolRules(budget=2, per_sponsor=1))
    send(policy, ANN, "a")
    send(policy, BEN, "b")
    send(policy, BEN, "x" * 100)
    assert not send(policy, CAT, "b").admitted
    assert send(policy, CAT, "a").admitted


def test_stopping_empties_the_pool_and_forgets_votes_but_keeps_the_catalogue():
    policy = SharingPolicy(PoolRules(), CATALOGUE)
    for member, prompt in (ANN, "aa"), (BEN, "aa"), (ANN, "b"):
        send(policy, member, prompt)
    assert policy.stop() == ["aa", "a"]
    assert [send(policy, member, "aa") for member in SPONSORS] == [(0, range(0), [])] * 3
    assert send(policy, ANN, "ccc").hits == 2
    policy.resume()
    assert not send(policy, BEN, "aa").admitted
    assert not send(policy, BEN, "b").admitted
    assert send(policy, ANN, "b").admitted


def test_the_coin_never_changes():
    """A release that changed it would toss again for every tenant, and so break the bound."""
    assert [n for n in range(256) if is_sponsor(bytes([n]) * 32, 0.02)] == [
        25,
        111,
        126,
        152,
        242,
        250,
    ]
    assert not is_sponsor(bytes(32), 0.4413877061)
    assert is_sponsor(bytes(32), 0.4413877063)


@given(st.binary(min_size=32, max_size=32), st.floats(0, 1), st.floats(0, 1))
def test_the_smaller_q_decides_and_only_removes_sponsors(seed, accepted, offered):
    member = Member.of("ann", seed, "pool", Sharing(pool_q=accepted), Sharing(pool_q=offered))
    sponsors = is_sponsor(seed, accepted) and is_sponsor(seed, offered)
    assert member == Member(True, offered > 0, "ann" if sponsors else None)
    assert is_sponsor(seed, 1)
    assert not is_sponsor(seed, 0)


@pytest.mark.parametrize(
    ("level", "member"), [("private", PRIVATE), ("catalogue", PINNED), ("pool", ANN)]
)
@pytest.mark.parametrize("pin", ["ours", "another", None])
def test_a_level_reads_the_catalogue_only_if_it_is_the_pinned_one(level, member, pin):
    accepted, offered = Sharing(catalogue=pin, pool_q=1), Sharing(catalogue="ours", pool_q=1)
    expected = member if pin == "ours" else replace(member, catalogue=False)
    assert Member.of("ann", bytes(32), level, accepted, offered) == expected


class ListLedger:
    """A list of (key, owner, end), oldest first."""

    def __init__(self, total, per_owner, seconds):
        self.total, self.per_owner, self.seconds, self.rows = total, per_owner, seconds, []

    def keys_of(self, *owners):
        return [key for key, owner, _ in self.rows if owner in owners]

    def keep(self, owner, chain, now):
        for key in reversed(chain):
            first = next((row[1] for row in self.rows if row[0] == key), owner)
            self.remove(key)
            self.rows.append((key, first, now + self.seconds))
        gone = []
        for owners, limit in ([owner], self.per_owner), ("xyz", self.total):
            while sum(keys := self.keys_of(*owners)) > limit:
                gone.append(self.remove(keys[0]))
        return gone

    def expire(self, now):
        return [self.remove(key) for key, _, end in self.rows if end <= now]

    def remove(self, key):
        self.rows = [row for row in self.rows if row[0] != key]
        return key


limits = st.sampled_from([12, 0, 5, 25, inf])
chains = st.lists(st.integers(1, 9), max_size=4, unique=True)
steps = st.tuples(st.integers(0, 3), st.sampled_from("xyz"), chains, st.integers(1, 20))


@given(limits, limits, limits, st.lists(steps, min_size=8, max_size=20))
def test_the_ledger_agrees_with_a_plain_list(total, per_owner, seconds, steps):
    """Each key is its own size."""
    ledger = Ledger(total, per_owner, seconds, size_of=lambda key: key)
    model, now = ListLedger(total, per_owner, seconds), 0
    for gap, owner, chain, removed in steps:
        now += gap
        assert ledger.expire(now) == model.expire(now)
        assert ledger.keep(owner, chain, now) == model.keep(owner, chain, now)
        assert (removed in ledger) == (removed in model.keys_of(*"xyz"))
        if removed in ledger:
            assert ledger.remove(removed) == model.remove(removed)
        for each in "xyz":
            assert ledger.keys_of(each) == model.keys_of(each)
            assert ledger.held_by(each) == sum(model.keys_of(each)) <= per_owner
        assert ledger.size == sum(model.keys_of(*"xyz")) <= total
        assert set(ledger._accounts) == {row[1] for row in model.rows}
