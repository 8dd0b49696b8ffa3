"""The digest of a model's folder: weights, configuration, tokenizer, chat template and the rest."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from stat import S_ISDIR

# What OpenSSF model-signing leaves out by default.
IGNORED = {".git", ".gitattributes", ".github", ".gitignore", "model.sig"}


def model_digest(folder: Path) -> str:
    """`sha256:SUBJECT+names:NAMES`.

    SUBJECT is the subject digest of an OpenSSF model-signing statement: SHA-256 over the files'
    SHA-256 digests, in path order. That alone would not notice a chat template renamed out of use,
    so NAMES covers the paths.
    """
    paths = model_files(folder)
    with ThreadPoolExecutor() as pool:
        subject = hashlib.sha256(b"".join(pool.map(_file_digest, paths)))
    names = hashlib.sha256(b"\0".join(os.fsencode(path.relative_to(folder)) for path in paths))
    return f"sha256:{subject.hexdigest()}+names:{names.hexdigest()[:32]}"


def model_files(folder: Path) -> list[Path]:
    # `is_file` would leave out, unhashed, a file for which the host's disk fails just then.
    return sorted(path for path in _entries(folder) if not S_ISDIR(path.stat().st_mode))


def file_stamps(folder: Path) -> dict[Path, list[tuple[int, int]]]:
    """Unlike a digest, these also show a file that was changed and then put back.

    Empty if the folder cannot be read.
    """
    try:
        return {
            path: [(found.st_ino, found.st_ctime_ns) for found in (path.lstat(), path.stat())]
            for path in [folder, *_entries(folder)]
        }
    except OSError:
        return {}


def _entries(folder: Path) -> list[Path]:
    entries = [path for path in folder.iterdir() if path.name not in IGNORED]
    for path in entries:  # grows as folders are found
        if path.is_dir() and not path.is_symlink():
            entries.extend(path.iterdir())
        elif not path.is_file():
            raise OSError(f"{path} is neither a file nor a plain folder, so it cannot be hashed")
    return entries


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
