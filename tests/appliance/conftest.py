import pytest

from tests.support.command import run_here


@pytest.fixture
def keyturn(monkeypatch, capsys):
    """The command, run in this process."""

    def run(*arguments, status=0):
        output = run_here(monkeypatch, capsys, *arguments, status=status)
        return output.out + output.err

    return run
