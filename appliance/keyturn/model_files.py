"""Putting the model where the attester hashes it and the engine loads it."""

import logging
import os
from fnmatch import fnmatch
from pathlib import Path

from keyturn.errors import InputError, KeyturnError
from keyturn.settings import Settings, is_path

HUB_FILES = ["*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def link_model(settings: Settings, settings_folder: Path, target: Path) -> None:
    folder = settings_folder / Path(settings.model).expanduser()
    if folder.is_dir():
        target.symlink_to(folder.resolve())
    elif is_path(settings.model):
        raise InputError(f"the model's folder, {folder}, does not exist")
    else:
        # The hub's cache may hold other files of this model. They must not change its digest.
        target.mkdir()
        for file in _download(settings).iterdir():
            if any(fnmatch(file.name, pattern) for pattern in HUB_FILES):
                (target / file.name).symlink_to(file.resolve())
    if not any(target.glob("*.safetensors")):
        raise InputError(f"{settings.model} has no safetensors weights, and no others are loaded")


def _download(settings: Settings) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import snapshot_download

    logging.getLogger("keyturn").info("fetching %s", settings.model)
    try:
        return Path(
            snapshot_download(
                settings.model,
                revision=settings.revision,
                allow_patterns=HUB_FILES,
                ignore_patterns="*/*",
            )
        ).absolute()
    except Exception as error:  # the hub's errors share no base class
        raise KeyturnError(
            f"{settings.model} is no folder, and cannot be fetched from Hugging Face: {error}"
        ) from None
