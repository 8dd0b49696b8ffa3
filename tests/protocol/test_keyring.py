"""Visits as the engine judges them, whatever the gateway lets through."""

import asyncio

import pytest

from keyturn.client.keyfile import KeyFile
from keyturn.client.tenant import make_visit
from keyturn.client.verification import Attested
from keyturn.engine.keyring import Keyring
from keyturn.errors import ApiError
from keyturn.protocol.record import Revocations, record_digest
from keyturn.protocol.visit import Proof
from keyturn_attestation.claims import Statement
from tests.support.impostor import statement


class Engine:
    def __init__(self):
        self.loaded = {}
        self.keyring = Keyring(self.load_key)
        text = statement(release_key=self.keyring.release_key.public)
        self.attested = Attested(Statement.model_validate_json(text), text)

    async def load_key(self, handle, key):
        self.loaded[handle] = key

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
        return self.keyring.admit(key_file.tenant_id, "", record_digest(key_file.record))


def tenant():
    return KeyFile.generate("https://localhost", "policy", "private")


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
