"""`keyturn` in this process."""

import sys

import pytest

from keyturn.cli import main


def run_here(monkeypatch, capsys, *arguments, status=0):
    monkeypatch.setattr(sys, "argv", ["keyturn", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        main()
    output = capsys.readouterr()
    assert ending.value.code == status, output
    return output
