"""CSV files, as spreadsheets save them."""

import codecs
import csv
import io
import re
from pathlib import Path

from keyturn.errors import InputError
from keyturn.files import read_bytes


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Those that are not blank, each with its line's number."""
    data = read_bytes(path)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook; save it as CSV")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Names and numbers are ASCII, so another encoding shows only in columns that are not read.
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
