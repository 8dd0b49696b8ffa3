"""The digest of a model's folder: weights, configuration, tokenizer, chat template and the rest."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# What OpenSSF model-signing leaves out by default.
IGNORED = {".git", ".gitattributes", ".github", ".gitignore", "model.sig"}


def model_digest(folder: Path) -> str:
    """`sha256:SUBJECT+names:NAMES`.

    SUBJECT is the subject digest of an OpenSSF model-signing statement: SHA-256 over the files'
    SHA-256 digests, in path order. That alone would not notice a chat template renamed out of use,
    so NAMES covers the paths.
    """
    paths = sorted(_files(folder))
    with ThreadPoolExecutor() as pool:
        subject = hashlib.sha256(b"".join(pool.map(_file_digest, paths)))
    names = hashlib.sha256(b"\0".join(os.fsencode(path.relative_to(folder)) for path in paths))
    return f"sha256:{subject.hexdigest()}+names:{names.hexdigest()[:32]}"


def _files(folder: Path) -> list[Path]:
    pending = [path for path in folder.iterdir() if path.name not in IGNORED]
    files = []
    while pending:
        path = pending.pop()
        if path.is_file():
            files.append(path)
        elif path.is_dir() and not path.is_symlink():
            pending.extend(path.iterdir())
        else:
            raise OSError(f"{path} is neither a file nor a plain folder, so it cannot be hashed")
    return files


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
