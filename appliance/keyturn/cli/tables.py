"""Rows, for a terminal or a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence

Rows = Sequence[Mapping[str, str | int]]

FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some locales take the wide forms too


def as_table(columns: Sequence[str], rows: Rows) -> str:
    laid_out = []
    for name in columns:
        numeric = any(isinstance(row[name], int) for row in rows)
        cells = [name.upper(), *(f"{row[name]:,}" if numeric else row[name] or "-" for row in rows)]
        width = max(len(str(cell)) for cell in cells)
        laid_out.append([f"{cell:{'>' if numeric else '<'}{width}}" for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*laid_out, strict=True))


def as_csv(columns: Sequence[str], rows: Rows) -> str:
    """Text is always quoted, and none of it is a formula."""
    output = io.StringIO()
    output.write(",".join(columns) + "\n")
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_inert(row[name]) for name in columns] for row in rows)
    return output.getvalue()


def _inert(cell: str | int) -> str | int:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
