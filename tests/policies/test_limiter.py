from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn_policies.limiter import Limiter, OverPlan, Size, allowance
from keyturn_policies.plans import Plan

PLAN = Plan(requests_per_minute=5, tokens_per_minute=600, concurrency=3)
accounts = st.sampled_from("ab")
steps = st.one_of(
    st.tuples(st.just("ask"), accounts, st.integers(1, 600)),
    st.tuples(st.just("end"), accounts, st.integers(0, 600)),
    st.tuples(st.just("wait"), accounts, st.integers(0, 40)),
)


@dataclass
class Clock:
    now: float = 0

    def __call__(self):
        return self.now


@settings(max_examples=200)
@given(st.lists(steps, min_size=10, max_size=40))
def test_it_admits_exactly_what_fits_and_says_when_the_rest_will(script):
    clock, admitted, running = Clock(), [], {"a": [], "b": []}
    limiter = Limiter(clock)

    def left(account, at):
        recent = [tokens for who, time, tokens in admitted if who == account and time > at - 60]
        return 5 - len(recent), 600 - sum(recent)

    def fits(account, tokens, at):
        requests, room = left(account, at)
        return requests > 0 and tokens <= room

    for step, account, number in script:
        if step == "wait":
            clock.now += number
        elif step == "end" and running[account]:
            reservation, line = running[account].pop(0)
            line[2] = min(number, line[2])
            limiter.settle(reservation, line[2])
            limiter.leave(account)
        elif step == "ask":
            try:
                limiter.enter(account, PLAN, 1)
            except OverPlan:
                assert len(running[account]) == 3 or not fits(account, 0, clock.now)
                continue
            assert len(running[account]) < 3
            try:
                reservation = limiter.reserve(account, PLAN, number)
            except OverPlan as over:
                limiter.leave(account)
                assert not fits(account, number, clock.now)
                held = sum(line[2] for _, line in running[account] if line[1] > clock.now - 60)
                if fits(account, number - held, clock.now):
                    assert over.wait == 1
                else:
                    assert fits(account, number, clock.now + over.wait)
                    assert not fits(account, number, clock.now + over.wait - 0.5)
                continue
            assert fits(account, number, clock.now)
            admitted.append([account, clock.now, number])
            running[account].append((reservation, admitted[-1]))
        found = limiter.left(account, PLAN)
        assert (found.requests, found.tokens) == left(account, clock.now)
        assert left(account, clock.now + found.reset) == (5, 600)


def test_nothing_is_kept_for_an_idle_account():
    limiter = Limiter(clock := Clock())
    limiter.enter("a", PLAN, 1)
    reservation = limiter.reserve("a", PLAN, 100)
    clock.now = 61
    limiter.left("b", PLAN)
    limiter.settle(reservation, 50)
    limiter.leave("a")
    assert not any(kept for kept in vars(limiter).values() if kept is not clock)


@given(
    tokens=st.integers(1, 100_000),
    context=st.none() | st.integers(2, 5000),
    concurrency=st.integers(1, 64),
    prompts=st.lists(st.integers(1, 3000), min_size=1, max_size=3),
    n=st.integers(1, 4),
    most=st.integers(1, 5000),
    stated=st.booleans(),
)
def test_an_allowance_fits_the_plan(tokens, context, concurrency, prompts, n, most, stated):
    plan = Plan(tokens_per_minute=tokens, context=context, concurrency=concurrency)
    size = Size(sum(prompts), max(prompts), n * len(prompts), most)

    def fits(each):
        in_context = max(prompts) + each <= (context or 1 << 30)
        return in_context and sum(prompts) + size.choices * each <= tokens

    try:
        each = allowance(plan, size, stated)
    except OverPlan as over:
        assert over.wait is None and not fits(most if stated else 1)
    else:
        assert fits(each) and (each == most if stated else 1 <= each <= most)


@pytest.mark.parametrize(
    ("tokens", "expected"), [(10_000_000, 128_000), (100_000, 3075), (10_000, 1024), (600, 150)]
)
def test_the_documented_lengths_without_max_tokens(tokens, expected):
    assert allowance(Plan(tokens_per_minute=tokens), Size(50, 50, 1, 128_000), False) == expected
