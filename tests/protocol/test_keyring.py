"""Visits as the engine judges them, whatever the gateway lets through."""

import asyncio
from itertools import permutations

import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.client.verification import Attested
from keyturn.client.visitor import make_visit
from keyturn.engine.keyring import Keyring
from keyturn.engine.ticket import Ticket
from keyturn.errors import ApiError
from keyturn.protocol.record import Revocations, record_digest
from keyturn.protocol.visit import Proof
from keyturn_attestation.claims import Sharing, Statement
from tests.support.impostor import statement


class Engine:
    def __init__(self):
        self.loaded, self.log = {}, []
        self.keyring = Keyring(self, Sharing())
        text = statement(release_key=self.keyring.release_key.public)
        self.attested = Attested(Statement.model_validate_json(text), text, policy=None, time=0)

    async def load_key(self, handle, key):
        await asyncio.sleep(0)
        self.loaded[handle] = key

    async def abort(self, request_ids):
        self.log.append(request_ids)

    async def drop_key(self, handle):
        await asyncio.sleep(0)
        self.log.append("dropped")
        del self.loaded[handle]

    def visit(self, key_file, release=True, now=0.0):
        return make_visit(key_file, self.attested, release, None, now)

    def receive(self, visit):
        """`ok`, or the error's code."""
        try:
            asyncio.run(self.keyring.receive(visit))
        except ApiError as error:
            return error.code
        return "ok"

    def admit(self, key_file):
        return Ticket(self.key(key_file).handle).fields()

    def key(self, key_file):
        return self.keyring.admit(key_file.tenant_id, record_digest(key_file.record))[0]


def tenant():
    return KeyFile.generate("https://localhost", "policy")


def revoking(key_file, *token_ids):
    for digit in token_ids:
        more = Revocations(tokens=[digit * 32])
        key_file = key_file.with_record(key_file.current_record.revoking(more))
    return key_file


def resigned(visit, signer, **changes):
    proof = Proof.unverified(visit.proof).model_copy(update=changes)
    return visit.model_copy(update={"proof": proof.sign(signer)})


def test_working_keys_differ_by_tenant_and_engine_and_survive_a_repeat():
    a, b, engine, other = tenant(), tenant(), Engine(), Engine()
    for where, who in [(engine, a), (engine, b), (other, a), (engine, a)]:
        assert where.receive(where.visit(who)) == "ok"
    working = [*engine.loaded.values(), *other.loaded.values()]
    assert len({*working, a.keys.cache_key, b.keys.cache_key}) == 5 and len(working) == 3
    assert engine.admit(a)["cache_salt"] != engine.admit(b)["cache_salt"]


def test_a_record_without_keys_admits_nothing():
    a, engine = tenant(), Engine()
    assert engine.receive(engine.visit(a, release=False)) == "ok"
    with pytest.raises(ApiError, match="not in the engine"):
        engine.admit(a)


def test_older_and_forgetful_records_are_refused():
    a, engine = tenant(), Engine()
    assert engine.receive(engine.visit(revoking(a, "1"))) == "ok"
    for stale in (a, revoking(a, "2"), revoking(a, "2", "3")):
        assert engine.receive(engine.visit(stale)) == "stale_record"
    assert engine.receive(engine.visit(revoking(a, "1", "2"))) == "ok"


def test_a_token_checked_against_an_older_record_is_not_admitted():
    a, engine = tenant(), Engine()
    engine.receive(engine.visit(a))
    assert engine.admit(a)
    engine.receive(engine.visit(revoking(a, "1"), release=False))
    with pytest.raises(ApiError, match="newer record"):
        engine.admit(a)


def test_signed_time_never_goes_back():
    a, engine = tenant(), Engine()
    for now in (5.0, 9.0, 7.0):
        engine.receive(engine.visit(a, now=now))
    assert engine.keyring.standing(a.tenant_id).signed_time == 9


def test_sealed_keys_open_only_for_their_tenant_statement_and_engine():
    a, b, engine, restarted = tenant(), tenant(), Engine(), Engine()
    visit = engine.visit(a)
    sealed = Proof.unverified(visit.proof).sealed_keys
    other_statement = statement(release_key=engine.keyring.release_key.public, model_name="other")

    stolen = resigned(engine.visit(b), b.releaser, sealed_keys=sealed)
    assert engine.receive(stolen) == "invalid_release"
    moved = resigned(visit, a.releaser, statement=other_statement)
    assert engine.receive(moved) == "invalid_release"
    assert restarted.receive(visit) == "stale_statement"
    relabelled = resigned(restarted.visit(a), a.releaser, sealed_keys=sealed)
    assert restarted.receive(relabelled) == "invalid_release"
    assert not engine.loaded and not restarted.loaded
    assert engine.receive(resigned(visit, a.releaser)) == "ok"


def test_only_the_tenant_signs_its_visits_and_records():
    a, b, engine = tenant(), tenant(), Engine()
    visit = engine.visit(a)
    by_releaser = a.current_record.sign(a.releaser)
    for forged in (
        resigned(visit, b.releaser),
        resigned(visit, b.releaser, record=b.record),
        resigned(visit, a.releaser, record=by_releaser),
    ):
        assert engine.receive(forged) == "invalid_signature"
    assert engine.receive(visit) == "ok"


def test_a_tenant_has_one_set_of_keys():
    a, engine = tenant(), Engine()
    assert engine.receive(engine.visit(a)) == "ok"
    assert (
        engine.receive(engine.visit(a.model_copy(update={"keys": tenant().keys}))) == "keys_differ"
    )
    assert len(engine.loaded) == 1


def test_copies_with_cache_keys_of_their_own_share_a_working_key():
    a, engine = tenant(), Engine()
    rotated = a.rotated()
    copy = a.with_record(rotated.current_record)
    assert len({a.keys.cache_key, rotated.keys.cache_key, copy.keys.cache_key}) == 3
    engine.receive(engine.visit(rotated))
    before = engine.admit(rotated)
    assert engine.receive(engine.visit(copy)) == "ok" and engine.admit(copy) == before


def test_a_generation_has_a_new_working_key_even_from_the_same_cache_key():
    a, engine = tenant(), Engine()
    engine.receive(engine.visit(a))
    old, same_keys = engine.loaded.copy(), a.rotated().model_copy(update={"keys": a.keys})
    assert engine.receive(engine.visit(same_keys)) == "ok"
    assert len(engine.loaded) == 1 and len({*old.values(), *engine.loaded.values()}) == 2


def test_a_rotation_comes_with_keys_and_an_erasure_without():
    a, engine = tenant(), Engine()
    engine.receive(engine.visit(a))
    before, erased = engine.admit(a), a.erased()
    assert engine.receive(engine.visit(a.rotated(), release=False)) == "keys_needed"
    assert engine.receive(engine.visit(erased)) == "tenant_erased"
    assert engine.admit(a) == before
    assert engine.receive(engine.visit(erased, release=False)) == "ok"
    for stale in (a, a.rotated().rotated(), revoking(a, "1", "2")):
        assert engine.receive(engine.visit(stale)) == "stale_record"
    assert not engine.loaded
    assert engine.receive(engine.visit(erased.revived())) == "ok" and engine.loaded


def test_requests_are_cancelled_then_aborted_and_only_then_is_the_key_dropped():
    a, engine = tenant(), Engine()
    engine.receive(engine.visit(a))
    key = engine.key(a)

    async def work():
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:  # vLLM swallows it too
            engine.log.append("cancelled")

    async def erase_under_load():
        request = asyncio.create_task(key.run("running", work))
        for _ in range(2):
            await asyncio.sleep(0)
        await engine.keyring.receive(engine.visit(a.erased(), release=False))
        return await asyncio.gather(request, key.run("late", work), return_exceptions=True)

    assert [error.code for error in asyncio.run(erase_under_load())] == ["stale_record"] * 2
    assert engine.log == ["cancelled", {"running"}, "dropped"]


def test_a_key_that_the_worker_failed_to_drop_is_dropped_by_the_next_visit(monkeypatch):
    a, engine = tenant(), Engine()
    engine.receive(engine.visit(a))
    erasure = engine.visit(a.erased(), release=False)
    with monkeypatch.context() as broken, pytest.raises(TypeError):
        broken.setattr(engine, "drop_key", None)
        engine.receive(erasure)
    assert engine.loaded and not engine.keyring.standing(a.tenant_id).released
    assert engine.receive(erasure) == "ok" and not engine.loaded


@pytest.mark.parametrize("erasing", [False, True])
def test_visits_that_overlap_leave_the_newest_generations_key_alone(erasing):
    a = tenant()
    b = a.rotated()
    last = b.erased() if erasing else b.rotated()

    async def all_at_once(engine, copies):
        visits = [engine.visit(copy, not copy.current_record.erased) for copy in copies]
        await asyncio.gather(*map(engine.keyring.receive, visits), return_exceptions=True)

    for copies in permutations([a, b, b, last]):
        asyncio.run(all_at_once(engine := Engine(), copies))
        assert engine.keyring.standing(a.tenant_id).record == last.record
        assert list(engine.loaded) == ([] if erasing else [engine.key(last).handle])
