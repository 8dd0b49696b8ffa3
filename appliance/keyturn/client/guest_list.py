"""Whom to invite: names, each with a plan or none, as a spreadsheet saves them."""

from collections.abc import Iterable
from pathlib import Path

from keyturn.client.operator import checked
from keyturn.errors import InputError
from keyturn.sheets import read_rows

Guest = tuple[str, str]  # a name and a plan

_NAME_HEADINGS = {"name", "names", "tenant", "tenants", "tenant name", "tenant_name"}


def read_guests(path: Path, default_plan: str) -> list[Guest]:
    rows = read_rows(path)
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
