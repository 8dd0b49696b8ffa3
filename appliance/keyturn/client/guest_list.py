"""Whom to invite: names, each with a plan or none, as a spreadsheet saves them."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from keyturn.client.operator import checked
from keyturn.errors import InputError
from keyturn.files import read_bytes

Guest = tuple[str, str]  # a name and a plan

_NAME_HEADINGS = {"name", "names", "tenant", "tenants", "tenant name", "tenant_name"}


def read_guests(path: Path, default_plan: str) -> list[Guest]:
    rows = _rows(path)
    headings = [cell.lower() for cell in rows[0][1]] if rows else []
    columns = [0, 1]
    if named := [column for column, cell in enumerate(headings) if cell in _NAME_HEADINGS]:
        if "plan" not in headings and len([*filter(None, headings)]) > 1:
            raise InputError(f"{path}: the first row has several headings, but none is `plan`")
        columns = [named[0], headings.index("plan") if "plan" in headings else len(headings)]
        del rows[0]
    elif "plan" in headings:
        raise InputError(f"{path}: the first row has the heading `plan`, but not `name`")
    guests = []
    for line, cells in rows:
        name, plan = (cells[column] if column < len(cells) else "" for column in columns)
        try:
            if {name.lower(), plan.lower()} & _NAME_HEADINGS and "plan" in map(str.lower, cells):
                raise InputError("headings belong in the first row, with no title above them")
            if any(cells[len(headings) if named else 2 :]):
                raise InputError("it has more cells than a name and a plan, or than the headings")
            guests.append((checked(name), checked(plan or default_plan)))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not guests:
        raise InputError(f"{path} holds no names")
    return guests


def refuse_repeats(guests: Iterable[Guest]) -> None:
    """Only one of the two invites would work."""
    seen = set()
    for name, _ in guests:
        if name.lower() in seen:
            raise InputError(f"{name} is named twice; letter case makes no difference")
        seen.add(name.lower())


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Those that are not blank, each with its line's number."""
    data = read_bytes(path)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook; save it as CSV")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Names are ASCII, so another encoding can only show in columns that are not read.
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
    text = re.sub(r"\Asep=[,;\t|]", "", text)  # Excel's hint
    found = re.search(r"[,;\t|]", re.sub('"[^"]*"', "", text))
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=found[0] if found else ",", skipinitialspace=True
    )
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if any(cells)]
