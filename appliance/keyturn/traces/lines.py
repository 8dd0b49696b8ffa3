"""Files of one record a line, plain or gzipped, read as a stream."""

import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from keyturn.errors import InputError, explain

MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 1 << 20


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Blank lines are left out."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH), ""), 1):
                if number > MAX_LINES:
                    raise InputError(f"{path} has more than {MAX_LINES:,} lines")
                if len(line) == MAX_LINE_LENGTH:
                    raise InputError(f"{path}, line {number}: longer than 1 MiB")
                if not line.isspace():
                    yield number, line
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither UTF-8 text nor named .gz; save it as UTF-8") from None


def records[Model: BaseModel](path: Path, shape: type[Model], advice: str) -> Iterator[Model]:
    """JSON Lines. A fault in the first record suggests the wrong kind of file, and gets advice."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. {advice}")
    started = False
    for number, line in numbered_lines(path):
        try:
            yield shape.model_validate_json(line.rstrip())
        except ValidationError as error:
            cause = explain(error).replace("at line 1 column", "at column")
            hint = "" if started else f". {advice}"
            raise InputError(f"{path}, line {number}: {cause}{hint}") from None
        started = True
    if not started:
        raise InputError(f"{path} is empty")
