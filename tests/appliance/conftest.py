import sys

import pytest

from keyturn.cli import main


@pytest.fixture
def keyturn(monkeypatch, capsys):
    """The command, run in this process."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["keyturn", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        output = capsys.readouterr()
        assert ending.value.code == status, output
        return output.out + output.err

    return run
