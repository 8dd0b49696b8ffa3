"""Keeping usage, and reading it for a period."""

import os
import sqlite3
from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime
from types import SimpleNamespace

import gevent
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.client.periods import Period, iso
from keyturn.errors import ApiError, InputError
from keyturn.gateway import ledger as ledger_module
from keyturn.gateway import reports
from keyturn.gateway.ledger import Ledger
from keyturn.gateway.reports import PAGE, usage_page
from keyturn.gateway.state import State
from keyturn.gateway.usage import merge
from keyturn.protocol.tokens import open_name, seal_name, user_id
from keyturn.protocol.usage import HOUR, UsageQuery
from keyturn_policies.plans import Plan

NOW = datetime(2027, 1, 5, 4, 30, tzinfo=UTC)


class Books:
    def __init__(self, folder):
        self.state, self.now = State(folder), 0
        self.ledger = Ledger(self.state.path, lambda: self.now)

    def add(self, account, user="", tokens=1):
        entry = self.ledger.entry(account, SimpleNamespace(uid=user, label="sealed"))
        self.ledger.close(entry, tokens, 0, completed=True)

    def rows(self, start=0, end=1000, only=None):
        cursor = ""
        while cursor is not None:
            query = UsageQuery(start=start * HOUR, end=end * HOUR, cursor=cursor)
            page = usage_page(self, self.ledger, query, only)
            yield from page.rows
            cursor = page.next

    def tokens(self, *period, **only):
        return {row.account: row.prompt_tokens for row in self.rows(*period, **only)}


@pytest.fixture
def books(tmp_path):
    return Books(tmp_path / "state")


def test_periods_that_meet_share_nothing_and_miss_nothing(books):
    for books.now, tokens in [
        (HOUR - 0.001, 1),
        (HOUR, 10),
        (2 * HOUR - 0.001, 100),
        (2 * HOUR, 5),
    ]:
        books.add("a", tokens=tokens)
    found = [books.tokens(hour, hour + 1) for hour in range(4)]
    assert found == [{"a": 1}, {"a": 110}, {"a": 5}, {}]


def test_pages_give_each_row_once_and_a_tenant_only_its_own(books):
    sizes = {"a": 1, "b": PAGE + 1, "c": 2}
    for account, users in sizes.items():
        for user in range(users):
            books.add(account, f"{user:x}" if user else "")
    assert Counter(row.account for row in books.rows()) == sizes
    assert {row.label for row in books.rows()} == {None}
    for account, users in sizes.items():
        assert Counter(row.account for row in books.rows(only=account)) == {account: users}
    for cursor in ("a/", "c/", "/", "~"):
        query = UsageQuery(start=0, end=HOUR, cursor=cursor)
        assert {row.account for row in usage_page(books, books.ledger, query, "b").rows} == {"b"}


def test_copies_merge_exactly(books, tmp_path):
    books.add("a")
    backup = sqlite3.connect(":memory:")
    books.state.db.backup(backup)
    books.add("a")
    afresh = Books(tmp_path / "afresh")  # the disk was lost, and the same hour goes on
    afresh.add("b", tokens=7)
    afresh.add("a", tokens=10)
    for target, expected in [(books, {"a": 2}), (afresh, {"a": 11, "b": 7})] * 2:
        with target.state.db as db:
            merge(db, backup)
        assert target.tokens() == expected


def test_a_full_disk_loses_nothing_and_then_fails_closed(books, monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_UNWRITTEN", 200)
    monkeypatch.setattr(ledger_module, "RETRY_SECONDS", 0.01)
    books.ledger._db.execute("PRAGMA max_page_count = 1")
    served = 0
    with pytest.raises(ApiError, match="cannot record usage"):
        while served < 5000:
            books.ledger.require_room(f"{served:032x}")
            books.add(f"{served:032x}")
            served += 1
    with pytest.raises(ApiError):  # rather than a report that is short
        books.tokens()
    books.ledger._db.execute("PRAGMA max_page_count = 100000")
    gevent.sleep(0.05)
    assert not books.ledger.unwritten and sum(books.tokens().values()) == served


def test_a_damaged_table_fails_closed_at_once_and_until_it_is_mended(books, monkeypatch):
    monkeypatch.setattr(ledger_module, "RETRY_SECONDS", 0.01)
    db, path = books.state.db, books.state.path

    def overwrite_usage(page):
        (root,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'usage'").fetchone()
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with path.open("r+b") as file:
            before = os.pread(file.fileno(), 4096, (root - 1) * 4096)
            os.pwrite(file.fileno(), page, (root - 1) * 4096)
        books.state.define({"gold": Plan()})  # so that the ledger reads the file anew
        return before

    sound = overwrite_usage(bytes(4096))
    books.add("acme")
    with pytest.raises(ApiError, match="cannot record usage"):
        books.ledger.require_room("globex")
    overwrite_usage(sound)
    gevent.sleep(0.05)
    books.ledger.require_room("globex")
    assert books.tokens() == {"acme": 1}


@pytest.mark.parametrize("defended", [True, False])
def test_one_tenants_backlog_stops_only_that_tenant(books, monkeypatch, defended):
    monkeypatch.setattr(ledger_module, "MAX_UNWRITTEN", 200)
    monkeypatch.setattr(ledger_module, "MAX_UNWRITTEN_EACH", 20 if defended else 200)
    books.state.db.execute("BEGIN IMMEDIATE")  # as a restore does
    with pytest.raises(ApiError, match="cannot record usage"):
        for user in range(201):
            books.ledger.require_room("greedy")
            books.add("greedy", f"{user:x}")
    with nullcontext() if defended else pytest.raises(ApiError):
        books.ledger.require_room("modest")
    books.state.db.rollback()


def test_users_who_wait_for_the_disk_count_once(books):
    books.add("a", "ann")
    books.state.db.execute("BEGIN IMMEDIATE")
    for user in ("ann", "bob", "bob", ""):
        books.add("a", user)
    counts = [books.ledger.users_with_newcomer("a", user) for user in ("ann", "bob", "", "cy")]
    assert counts == [None, None, None, 3] and books.ledger.users_with_newcomer("b", "ann") == 1
    books.state.db.rollback()


@pytest.mark.parametrize("defended", [True, False])
def test_a_flood_of_reports_holds_up_neither_others_nor_the_state(books, monkeypatch, defended):
    """SQLite's log grows for as long as any reader is open."""

    def slowly(work):
        nonlocal reads
        reads += 1
        gevent.sleep(0.02)
        return work()

    def flood(account, delay):
        gevent.sleep(delay)
        while writing:
            books.tokens(only=account)

    monkeypatch.setattr(reports, "aside", slowly)
    if not defended:
        monkeypatch.setattr(reports, "_turn", nullcontext)
    books.ledger._db.execute("PRAGMA wal_autocheckpoint = 1")
    reads, writing = 0, True
    floods = [gevent.spawn(flood, account, at / 1000) for at, account in enumerate("ab" * 10)]
    operator = gevent.spawn_later(0.02, lambda: (reads, books.tokens(), reads))
    for _ in range(200):
        gevent.sleep(0.002)
        books.add("c")
    writing = False
    gevent.joinall(floods, raise_error=True)
    before, _, after = operator.get()
    pages = books.state.path.with_suffix(".db-wal").stat().st_size // 4096
    assert (after - before <= 4 and pages < 100) == defended


@given(st.text(min_size=1, max_size=256).filter(str.isprintable))
def test_a_label_opens_for_its_tenant_and_user_alone(name):
    mine, other = bytes(32), b"\1" * 32
    uid, label = user_id(mine, name), seal_name(mine, name)
    assert open_name(mine, uid, label) == name
    assert open_name(other, uid, label) is open_name(mine, "0" * 32, label) is None
    assert len(name.encode()) > 64 or len(label) == len(seal_name(mine, "a"))


@pytest.mark.parametrize(
    ("typed", "start", "end"),
    [
        ((None, None, None), "2027-01-01T00", "2027-02-01T00"),
        *(
            ((month, None, None), "2026-12-01T00", "2027-01-01T00")
            for month in ("2026-12", " 2026/12\r", "12/2026", "Dec 2026", "LAST-MONTH")
        ),
        *(
            ((day, None, None), "2027-01-04T00", "2027-01-05T00")
            for day in ("2027-1-4", "20270104", "4 January 2027", "Jan 4, 2027", "yesterday")
        ),
        (("2028-02", None, None), "2028-02-01T00", "2028-03-01T00"),
        ((None, "2026-11", "2026-12-31"), "2026-11-01T00", "2027-01-01T00"),
        ((None, "2027-01-02", None), "2027-01-02T00", "2027-01-06T00"),
        ((None, "2027-01-02 9:00", "2027-01-02t12:00:00.000z"), "2027-01-02T09", "2027-01-02T12"),
        ((None, "2027-01-02T05:30+05:30", "2027-01-02 03 UTC"), "2027-01-02T00", "2027-01-02T03"),
    ],
)
def test_periods_as_people_type_them(typed, start, end):
    period = Period.typed(*typed, NOW)
    assert (iso(period.start), iso(period.end)) == (f"{start}:00:00Z", f"{end}:00:00Z")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ((None, "2027-01-02T09:30", None), "09:00:00Z or 2027-01-02T10:00:00Z"),
        ((None, "2027-01-02T09:00+05:30", None), "whole UTC hour"),
        ((None, "2027-01-03", "2027-01-02"), "is empty"),
        (("2027-01", "2027-01", None), "not both"),
        *(((text, None, None), "no month") for text in ("01/02/2027", "2027-02-30", "", "9999-12")),
    ],
)
def test_no_period_is_guessed_or_rounded(typed, cause):
    with pytest.raises(InputError, match=cause):
        Period.typed(*typed, NOW)


@given(st.text("0129-/:+TZ ", max_size=24) | st.datetimes().map(str))
def test_any_text_is_whole_hours_or_refused(text):
    try:
        period = Period.typed(None, text, "2999-01", NOW)
    except InputError:
        return
    UsageQuery(start=int(period.start.timestamp()), end=int(period.end.timestamp()))
