"""A record's adapters, when copies of a key file change them apart."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from keyturn.protocol.holdings import NONE, REMOVALS_KEPT, Holdings, version
from keyturn.protocol.record import Record

NAMES = A, B, C = [letter * 32 for letter in "abc"]
FIRST = Record(number=1, releaser=bytes(32))
copies = st.integers(0, 2)
changes = st.tuples(st.sampled_from(["add", "remove"]), st.sampled_from(NAMES))


def adding(record, name, digest=0):
    stored = version(record.adapters.next_serial, f"{digest:064x}")
    return record.holding(record.adapters.adding(name, stored))


def removing(record, name):
    return record.holding(record.adapters.removing(name))


def files(record):
    return {(name, record.adapters.versions[name]) for name in record.adapters.present}


@settings(max_examples=200)
@given(st.lists(st.tuples(copies, changes | st.booleans() | copies), max_size=25))
def test_copies_agree_once_they_meet_and_none_brings_back_what_it_has_put_behind_it(steps):
    """A boolean step starts a generation, erased or not."""
    records, gone = [FIRST] * 3, [set(), set(), set()]
    for now, (i, step) in enumerate(steps):
        before = records[i]
        if isinstance(step, bool):
            records[i] = before.next_generation(erased=step)
            assert files(records[i]) == (set() if step else files(before))
        elif isinstance(step, int):
            records[i], gone[i] = before.reconciled(other := records[step]), gone[i] | gone[step]
            assert records[i].may_replace(other)
            assert (
                files(records[i]) == files(other.reconciled(before)) <= files(before) | files(other)
            )
        else:
            action, name = step
            records[i] = adding(before, name, now) if action == "add" else removing(before, name)
            assert (name in records[i].adapters.present) == (action == "add" and not before.erased)
        gone[i] |= files(before) - files(records[i])
        assert records[i].may_replace(before) and not files(records[i]) & gone[i]


def test_changes_to_different_names_both_count_and_a_removal_beats_a_replacement_beside_it():
    shared = adding(FIRST, A)
    assert adding(shared, B).reconciled(adding(shared, C)).adapters.present == [A, B, C]
    assert removing(shared, A).reconciled(adding(shared, A, 1)).adapters.present == []


def test_a_higher_number_does_not_undo_a_change_of_adapters():
    old = adding(FIRST, A)
    busy = old.model_copy(update={"number": 99})
    assert busy.may_replace(old)
    assert not any(map(busy.may_replace, [removing(old, A), adding(old, A, 1), adding(old, B)]))


def test_names_that_come_and_go_leave_the_record_small_and_stay_removed():
    record = early = adding(adding(FIRST, A), B)
    record = removing(record, B)
    for name in (f"{number:032x}" for number in range(3 * REMOVALS_KEPT)):
        record = removing(adding(record, name), name)
    assert len(record.adapters.versions) == 1 + REMOVALS_KEPT and B not in record.adapters.versions
    assert record.adapters.present == record.adapters.merge(early.adapters).present == [A]


def test_a_record_with_no_adapters_does_not_mention_them():
    assert FIRST.next_generation(erased=True).adapters == NONE
    assert "adapters" not in FIRST.model_dump() and "adapters" in adding(FIRST, A).model_dump()


@pytest.mark.parametrize("versions", [{"../" + A[3:]: version(1)}, {A: version(1, "../x")}])
def test_a_record_cannot_name_a_path(versions):
    with pytest.raises(ValidationError):
        Holdings(versions=versions)
