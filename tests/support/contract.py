"""The errors that the manual promises."""

import re
from pathlib import Path

_REFERENCE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
STATUSES = {
    code: int(status)
    for status, codes in re.findall(r"^\| (\d{3}) \| (.*?) \|", _REFERENCE, re.MULTILINE)
    for code in re.findall(r"`(\w+)`", codes)
}


def in_contract(status, error):
    """A stream has sent its 200 by the time that it fails."""
    shaped = error.keys() == {"message", "type", "code", "param"}
    return shaped and error["code"] in STATUSES and status in (200, STATUSES[error["code"]])
