"""Readies this process for the audit. Nothing here may import vLLM or torch before that."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keyturn.engine import local
from keyturn.engine.architectures import backend_for
from keyturn.engine.audit.report import Report
from keyturn.errors import InputError, KeyturnError
from keyturn.model_files import link_model


def audit_cache(model: str, tokens: int, dump_folder: Path | None) -> Report:
    with tempfile.TemporaryDirectory() as private, _output_to_stderr():
        folder = Path(private) / "model"
        try:
            link_model(model, Path.cwd(), folder)
            backend_for(folder)
        except KeyturnError as error:
            raise InputError(str(error)) from None
        if dump_folder:
            _make_writable(dump_folder)
        local.prepare_environment(Path(private), "cpu")
        # On a machine that has other work, threads that spin make the audit several times slower.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        warnings.simplefilter("ignore", FutureWarning)  # vLLM's

        from keyturn.engine.audit import trials

        return trials.run(folder, tokens, dump_folder)


def _make_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write dumps to the folder {folder}: {error.strerror}") from None


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """vLLM logs to standard output, and compiled libraries write there past `sys.stdout`."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
