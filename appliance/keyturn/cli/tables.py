"""Rows, for a terminal or a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence

from keyturn.columns import aligned

Rows = Sequence[Mapping[str, str | int]]

FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some locales take the wide forms too


def as_table(columns: Sequence[str], rows: Rows) -> str:
    cells = [[_shown(row[name]) for name in columns] for row in rows]
    words = {at for at, name in enumerate(columns) if all(type(row[name]) is str for row in rows)}
    return aligned([[*map(str.upper, columns)], *cells], words)


def as_csv(columns: Sequence[str], rows: Rows) -> str:
    """Text is always quoted, and none of it is a formula."""
    output = io.StringIO()
    output.write(",".join(columns) + "\n")
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_inert(row[name]) for name in columns] for row in rows)
    return output.getvalue()


def _shown(cell: str | int) -> str:
    return f"{cell:,}" if isinstance(cell, int) else cell or "-"


def _inert(cell: str | int) -> str | int:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
