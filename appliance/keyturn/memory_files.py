"""Files that have no name, and never reach a disk."""

import ctypes
import os

CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file() -> int:
    """Its descriptor. Portable builds of Python, such as conda's, lack `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"keyturn", CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor
