"""Logs that cannot hold tenants' data.

Libraries put requests into messages, tracebacks and prints, in ways that no filter could list.
So before a process sees any, it closes its output to them, and logs only where they spoke.
"""

import logging
import os
import sys
import traceback
from pathlib import Path

FORMAT = "%(asctime)s {process}: %(message)s"
DATE_FORMAT = "%Y-%m-%d %H:%M:%S"


def start(process: str) -> None:
    """Ordinary logging, for a process that holds no tenant's data, or none yet."""
    logging.basicConfig(format=FORMAT.format(process=process), datefmt=DATE_FORMAT)
    logging.getLogger("keyturn").setLevel(logging.INFO)


def withhold_content(process: str) -> None:
    """From here on, nothing reaches the operator but keyturn's own messages and code locations."""
    sys.stdout.flush()
    sys.stderr.flush()
    handler = logging.StreamHandler(os.fdopen(os.dup(2), "w"))
    handler.setFormatter(_Locations(FORMAT.format(process=process), DATE_FORMAT))
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)

    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.handlers, logger.propagate = [], True
    logging.root.handlers = [handler]
    logging.getLogger("keyturn").setLevel(logging.INFO)
    sys.excepthook = lambda *error: logging.getLogger("keyturn").error("failed", exc_info=error)


class _Locations(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name == "keyturn":
            message = record.getMessage()
        else:
            message = f"{record.levelname} from {record.name}:{record.lineno} (text withheld)"
        if record.exc_info and (error := record.exc_info[1]):
            message += f"\n  {type(error).__name__}" + "".join(
                f"\n    {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
                for frame, line in traceback.walk_tb(error.__traceback__)
            )
        return super().format(logging.makeLogRecord({"msg": message}))
