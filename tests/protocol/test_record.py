from hypothesis import given
from hypothesis import strategies as st

from keyturn.client import tokens
from keyturn.client.keyfile import KeyFile, KeyStore
from keyturn.protocol.record import Record, Revocations
from keyturn.protocol.tokens import Token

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


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([None, "ann", "bob"]), times)))
def test_revoking_covers_all_before_and_none_after_whatever_the_clock_does(steps):
    class Store(KeyStore):
        key_file = KeyFile.generate("https://localhost", "policy", "private")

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
