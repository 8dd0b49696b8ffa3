"""Putting the model where the attester hashes it and the engine loads it."""

import logging
import os
from fnmatch import fnmatch
from pathlib import Path

from keyturn.errors import InputError, KeyturnError
from keyturn.files import expand
from keyturn.settings import is_path

HUB_FILES = ["*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def link_model(model: str, base: Path, target: Path, revision: str | None = None) -> None:
    """`model` is a hub name, or a folder that may be relative to `base`."""
    folder = base / expand(model)
    if folder.is_dir():
        target.symlink_to(folder.resolve())
    elif is_path(model):
        raise InputError(f"the model's folder, {folder}, does not exist")
    else:
        # The hub's cache may hold other files of this model. They must not change its digest.
        target.mkdir()
        for file in _download(model, revision).iterdir():
            if any(fnmatch(file.name, pattern) for pattern in HUB_FILES):
                (target / file.name).symlink_to(file.resolve())
    if not any(target.glob("*.safetensors")):
        raise InputError(f"{model} has no safetensors weights, and no others are loaded")


def _download(model: str, revision: str | None) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, snapshot_download

    # Some mirrors ask for an endless timeout, and httpcore2 overflows on one of over 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
    logging.getLogger("keyturn").info("fetching %s", model)
    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=HUB_FILES,
                ignore_patterns="*/*",
            )
        ).absolute()
    except Exception as error:  # the hub's errors share no base class
        raise KeyturnError(
            f"{model} is no folder, and cannot be fetched from Hugging Face: {error}"
        ) from None
