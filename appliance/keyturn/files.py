"""Reading what people type, and writing what must not be lost."""

import os
import re
import shutil
import tempfile
import tomllib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path
from pydantic import BaseModel, ValidationError

from keyturn.errors import InputError, explain
from keyturn_attestation.evidence import SignedManifest

MAX_FILE_BYTES = 4 << 20
MAX_SQUARED_DOTS = 1_000_000
# TOML's strings and comments. Closing quotes are optional, so that nothing is scanned twice.
_PROSE = re.compile(
    r'"{3}(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?|'
    r"'{3}(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*",
    re.DOTALL,
)
# Editors show these as a line's end, or reorder the text after them. TOML reads on regardless.
_MISLEADING = re.compile(r"[\x85\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def expand(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for an unknown user


def home() -> Path:
    chosen = os.environ.get("KEYTURN_HOME")
    return expand(chosen).absolute() if chosen else user_config_path("keyturn")


def exists(path: Path) -> bool:
    """Path's own takes a closed folder or a failing disk for a missing file."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return True


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_toml[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    return parse_toml(read_text(path), model, path)


def parse_toml[Model: BaseModel](text: str, model: type[Model], path: Path) -> Model:
    _check_comments(text, path)
    # tomllib's time and memory grow with the square of a dotted key's length.
    lines = _PROSE.sub("", text).split("\n")
    if sum(line.count(".") ** 2 for line in lines) > MAX_SQUARED_DOTS:
        raise InputError(f"{path} is nested too deeply")
    try:
        return model.model_validate(tomllib.loads(text))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    except ValueError as error:  # TOMLDecodeError, or a number of thousands of digits
        raise InputError(f"{path} is not valid TOML: {error}{_culprit(error)}") from None


def _culprit(error: ValueError) -> str:
    """Word processors and web pages put in quotes and spaces that only look right."""
    found = (
        error.doc[error.pos : error.pos + 1] if isinstance(error, tomllib.TOMLDecodeError) else ""
    )
    if found.isascii():
        return ""
    return f"; it has a {unicodedata.name(found, 'special character').lower()} there, so retype it"


def _check_comments(text: str, path: Path) -> None:
    """Or a line that seems to be in force could be part of a comment."""
    for prose in _PROSE.finditer(text):
        if prose[0].startswith("#") and (found := _MISLEADING.search(prose[0])):
            line = text.count("\n", 0, prose.start()) + 1
            raise InputError(
                f"{path}, line {line}: a comment holds the invisible U+{ord(found[0]):04X}, "
                "which can hide a setting in it; delete that, or end the line properly"
            )


def read_json[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def bundle_beside(manifest: Path) -> Path:
    return manifest.with_name(f"{manifest.name}.sigstore.json")


def read_signed_manifest(manifest: Path, bundle: Path | None = None) -> SignedManifest:
    return SignedManifest(
        manifest=read_bytes(manifest), bundle=read_bytes(bundle or bundle_beside(manifest))
    )


def write_json(path: Path, document: BaseModel, *, replace: bool = False) -> None:
    write_text(path, document.model_dump_json(indent=2) + "\n", replace=replace)


def write_text(path: Path, text: str, *, replace: bool = False, secret: bool = True) -> None:
    write_chunks(path, [text.encode()], replace=replace, secret=secret)


def write_chunks(
    path: Path, chunks: Iterable[bytes], *, replace: bool = False, secret: bool = True
) -> None:
    """Write all or nothing. An existing file stays unless `replace` is set.

    A secret gets mode 0600. Anything else follows the umask, or the file that it replaces.
    """
    path = path.resolve()  # a link to a key file must keep pointing at the current one
    path.parent.mkdir(0o700 if secret else 0o777, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        draft = Path(scratch) / "draft"
        draft.touch(0o600 if secret else 0o666)
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            if not secret and path.exists():
                _copy_access(path, draft)
            draft.replace(path)
        else:
            try:
                path.hardlink_to(draft)
            except FileExistsError:
                raise InputError(f"{path} exists already, and was left as it is") from None
    if os.name == "posix":
        sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    opened = os.open(path, os.O_RDONLY)
    try:
        os.fsync(opened)
    finally:
        os.close(opened)


def _copy_access(original: Path, copy: Path) -> None:
    """So that an agent under another user can still read a policy that root has changed."""
    if os.name == "posix":
        status = original.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(PermissionError):
                os.chown(copy, owner, group)
    shutil.copymode(original, copy)


def private_folder(path: Path) -> Path:
    path.mkdir(0o700, parents=True, exist_ok=True)
    return path
