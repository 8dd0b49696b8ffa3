import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyturn.client import tokens
from keyturn.client.keyfile import KeyFile, KeyStore
from keyturn.protocol.record import MAX_LINEAGE, Record, Revocations
from keyturn.protocol.tokens import Token
from keyturn_attestation.claims import Sharing

USERS = ["a" * 32, "b" * 32]
TOKENS = [
    Token(iss="0" * 64, jti=f"{ms:012x}{i:020x}", iat=0, exp=0, uid=uid)
    for ms in range(1, 6)
    for i, uid in enumerate([None, *USERS])
]
times = st.integers(1, 5)
revocations = st.one_of(
    times.map(lambda ms: Revocations(all_until_ms=ms)),
    st.builds(lambda u, ms: Revocations(users_until_ms={u: ms}), st.sampled_from(USERS), times),
    st.sampled_from(TOKENS).map(lambda token: Revocations(tokens=[token.jti])),
)
copies = st.integers(0, 2)
LEVELS = ["private", "catalogue", "pool"]
terms = st.builds(
    Sharing, catalogue=st.sampled_from([None, "a", "b"]), pool_q=st.sampled_from([0.0, 0.02, 1.0])
)
choices = st.tuples(st.sampled_from(LEVELS), terms)


def revoked(revocations):
    return {token.jti for token in TOKENS if revocations.revokes(token)}


@given(st.lists(st.tuples(copies, revocations | copies), max_size=30))
def test_copies_of_a_record_never_lose_or_invent_a_revocation(steps):
    records = [Record(number=1, releaser=bytes(32))] * 3
    known = [set(), set(), set()]
    for i, step in steps:
        before = records[i]
        if isinstance(step, Revocations):
            records[i], known[i] = before.revoking(step), known[i] | revoked(step)
        else:
            records[i], known[i] = before.reconciled(records[step]), known[i] | known[step]
            assert records[i].may_replace(records[step])
        assert records[i].may_replace(before)
        assert revoked(records[i].revocations) == known[i]
        for j in range(3):
            assert not records[i].may_replace(records[j]) or known[i] >= known[j]


@settings(max_examples=300)
@given(st.lists(st.tuples(copies, st.booleans() | revocations | copies), max_size=30))
def test_copies_of_a_record_never_miss_or_undo_a_rotation_or_an_erasure(steps):
    """A boolean step starts a generation, erased or not. `known` is the ones a copy has seen."""
    records, known = [Record(number=1, releaser=bytes(32))] * 3, [frozenset()] * 3
    for now, (i, step) in enumerate(steps):
        before = records[i]
        if isinstance(step, bool):
            records[i], known[i] = before.next_generation(erased=step), known[i] | {now}
            assert records[i].generation > before.generation and records[i].erased == step
        elif isinstance(step, Revocations):
            records[i] = before.revoking(step)
        else:
            other, mine, theirs = records[step], known[i], known[step]
            records[i], known[i] = before.reconciled(other), mine | theirs
            assert records[i].may_replace(other)
            if mine >= theirs or theirs >= mine:
                ahead = before if mine >= theirs else other
                assert (records[i].generation, records[i].erased) == (
                    ahead.generation,
                    ahead.erased,
                )
            else:
                known[i] |= {now}
                assert records[i].generation > max(before.generation, other.generation)
                assert records[i].erased == (before.erased or other.erased)
        assert records[i].may_replace(before) and records[i].generation >= before.generation
        for j in range(3):
            assert not records[i].may_replace(records[j]) or known[i] >= known[j]


def test_a_copy_too_far_behind_to_be_recognised_costs_one_more_generation():
    behind = ahead = Record(number=1, releaser=bytes(32)).next_generation(erased=False)
    for _ in range(MAX_LINEAGE):
        assert behind.reconciled(ahead) == ahead
        ahead = ahead.next_generation(erased=False)
    merged = behind.reconciled(ahead)
    assert merged.may_replace(behind) and merged.may_replace(ahead)
    assert (merged.generation, len(merged.lineage)) == (ahead.generation + 1, MAX_LINEAGE)


def allowed(record):
    """All that a record lets the appliance do."""
    return (
        {*LEVELS[: LEVELS.index(record.sharing) + 1]}
        | {record.accepted.catalogue} - {None}
        | {q for q in (0.02, 1.0) if q <= record.accepted.pool_q}
    )


def check_choices(steps):
    """`known` is the choices that a copy has heard of."""
    records, known = [Record(number=1, releaser=bytes(32))] * 3, [frozenset()] * 3
    for now, (i, step) in enumerate(steps):
        before = records[i]
        if isinstance(step, tuple):
            records[i], known[i] = before.choosing(*step), known[i] | {now}
            assert records[i].sharing == step[0]
        elif isinstance(step, Revocations):
            records[i] = before.revoking(step)
        elif isinstance(step, bool):
            records[i] = before.next_generation(erased=step)
        else:
            other, mine, theirs = records[step], known[i], known[step]
            records[i], known[i] = before.reconciled(other), mine | theirs
            assert records[i].may_replace(other)
            if mine >= theirs or theirs >= mine:
                assert allowed(records[i]) == allowed(before if mine >= theirs else other)
            else:
                known[i] |= {now}
                assert allowed(records[i]) == allowed(before) & allowed(other)
        assert records[i].may_replace(before)
        for j in range(3):
            assert not records[i].may_replace(records[j]) or known[i] >= known[j]


@settings(max_examples=200)
@given(st.lists(st.tuples(copies, choices | copies | st.booleans() | revocations), max_size=30))
def test_copies_of_a_record_never_undo_a_choice_of_level(steps):
    check_choices(steps)


def test_control_by_number_alone_a_busy_copy_undoes_one(monkeypatch):
    pool, private = ("pool", Sharing(pool_q=1.0)), ("private", Sharing())
    busy = [(1, Revocations(all_until_ms=ms)) for ms in (1, 2)]
    steps = [(0, pool), (1, 0), (0, private), *busy, (0, 1)]
    check_choices(steps)
    monkeypatch.setattr(Record, "_chose_after", lambda *_: True)
    with pytest.raises(AssertionError):
        check_choices(steps)


def test_a_copy_too_far_behind_to_be_recognised_can_only_narrow_the_level():
    for old, new in (LEVELS[1:], LEVELS[:0:-1]):
        behind = ahead = Record(number=1, releaser=bytes(32)).choosing(old, Sharing())
        for _ in range(MAX_LINEAGE):
            assert behind.reconciled(ahead) == ahead
            ahead = ahead.choosing(new, Sharing())
        merged = behind.reconciled(ahead)
        assert merged.may_replace(behind) and merged.may_replace(ahead)
        assert (merged.sharing, len(merged.choices)) == ("catalogue", MAX_LINEAGE)


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([None, "ann", "bob"]), times)))
def test_revoking_covers_all_before_and_none_after_whatever_the_clock_does(steps):
    class Store(KeyStore):
        key_file = KeyFile.generate("https://localhost", "policy")

        def read(self):
            return self.key_file

        def update(self, change):
            self.key_file = change(self.key_file)

    store, live, dead, clock = Store("a"), [], [], tokens._now_ms
    try:
        for issuing, user, now in steps:
            tokens._now_ms = lambda now=now: now * 30_000
            if issuing:
                live.append((now, tokens.issue(store.read(), user, 60)))
            else:
                tokens.revoke_user(store, user) if user else tokens.revoke_all(store)
                hit = [pair for pair in live if user in (None, pair[1].sub)]
                dead += [token for at, token in hit if at <= now + 2]  # up to a minute ahead
                live = [pair for pair in live if pair not in hit]
            held = store.read().current_record.revocations
            assert all(map(held.revokes, dead))
            assert not issuing or not held.revokes(live[-1][1])
    finally:
        tokens._now_ms = clock
