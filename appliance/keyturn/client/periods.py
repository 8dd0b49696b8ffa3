"""Periods of whole UTC hours, from what people type."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from keyturn.errors import InputError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DAY, HOUR = timedelta(days=1), timedelta(hours=1)
# Never 01/02/2027, which half the world reads as February.
MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y", "%Y %b", "%Y %B")
DAYS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME = re.compile(r"(.+?)[T ]+(\d\d?)((?::\d\d)+(?:\.\d+)?)? *(?:Z|UTC|GMT)? *([+-][\d:]+)?")


@dataclass(frozen=True)
class Period:
    start: datetime
    end: datetime  # the first moment after it

    @classmethod
    def typed(cls, whole: str | None, first: str | None, last: str | None, now: datetime) -> Self:
        """A month or a day, or from `first` through `last`. With none of them, this month."""
        if whole is not None and (first, last) != (None, None):
            raise InputError("give a period, or --from and --to, but not both")
        if (first, last) == (None, None):
            first = last = "this month" if whole is None else whole
        start = EPOCH if first is None else _span(first, now)[0]
        end = _span("today" if last is None else last, now)[1]
        if start >= end:
            raise InputError(f"the period from {iso(start)} up to {iso(end)} is empty")
        return cls(start, end)


def iso(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def _span(text: str, now: datetime) -> tuple[datetime, datetime]:
    """The start and end of a month or a day. For a time they are the same."""
    with suppress(ValueError, OverflowError):
        if (span := _dates(text, now) or _time(text, now)) and span[0] >= EPOCH:
            return span
    raise InputError(
        f"{text[:40]!r} is no month, date or time: write 2027-01, 2027-01-31, 2027-01-31T12:00Z, "
        "today, yesterday or last-month"
    )


def _dates(text: str, now: datetime) -> tuple[datetime, datetime] | None:
    words = " ".join(re.split(r"[-/.,\s]+", text.strip().lower()))
    today = now.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    first = today.replace(day=1)
    months = {"this month": first, "last month": (first - DAY).replace(day=1)}
    days = {"today": today, "yesterday": today - DAY}
    words = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", words)
    if month := months.get(words) or _parsed(words, MONTHS):
        return month, (month + 31 * DAY).replace(day=1)
    if day := days.get(words) or _parsed(words, DAYS):
        return day, day + DAY
    return None


def _time(text: str, now: datetime) -> tuple[datetime, datetime] | None:
    match = _TIME.fullmatch(text.strip().upper()[:100])
    if not (match and (day := _dates(match[1], now)) and day[1] - day[0] == DAY):
        return None
    clock = f"{match[2]:0>2}{match[3] or ''}{match[4] or 'Z'}"
    moment = datetime.fromisoformat(f"{day[0].date()}T{clock}").astimezone(UTC)
    if past := (moment - EPOCH) % HOUR:
        hours = f"{iso(moment - past)} or {iso(moment - past + HOUR)}"
        raise InputError(f"usage is kept by the whole UTC hour: for {text!r}, write {hours}")
    return moment, moment


def _parsed(words: str, spellings: tuple[str, ...]) -> datetime | None:
    for spelling in spellings:
        with suppress(ValueError):
            return datetime.strptime(words, spelling).replace(tzinfo=UTC)
    return None
