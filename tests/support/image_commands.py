"""`keyturn` in this process."""

import sys

import pytest

from keyturn import cli


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def keyturn(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["keyturn", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert ended.value.code == status, output
        return output

    return keyturn
