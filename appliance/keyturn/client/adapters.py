"""A tenant's adapters. An upload only stores a file; the signed record says which are served."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from keyturn.client.line import answer_of
from keyturn.errors import InputError, KeyturnError, Unreachable
from keyturn.files import read_text
from keyturn.protocol.adapters import Listed, Listing, Manifest, Stored, Terms, name_id
from keyturn.protocol.holdings import Holdings
from keyturn.protocol.names import NAME, NAME_RULE

if TYPE_CHECKING:
    from keyturn.client.tenant import Tenant

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CONVERSION = (
    "import torch, safetensors.torch as s; "
    f"s.save_file(torch.load('adapter_model.bin', 'cpu', weights_only=True), '{WEIGHTS}')"
)
PIECE_BYTES = 1 << 18


@dataclass(frozen=True)
class Upload:
    config: dict[str, Any]
    weights: bytes | Path  # safetensors

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        """As PEFT's `save_pretrained` leaves it."""
        folder = folder.parent if folder.name in (CONFIG, WEIGHTS) else folder
        try:
            config = json.loads(read_text(folder / CONFIG))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{folder / CONFIG} is not valid JSON: {error}") from None
        if not isinstance(config, dict):
            raise InputError(f"{folder / CONFIG} is not a JSON object")
        if not (folder / WEIGHTS).exists() and any(folder.glob("adapter_model.*")):
            raise InputError(
                f"{folder} has no {WEIGHTS}, and only safetensors are taken. To convert "
                f'adapter_model.bin, run there: python -c "{CONVERSION}"'
            )
        return cls(config, folder / WEIGHTS)

    def open(self) -> BinaryIO:
        if isinstance(self.weights, bytes):
            return io.BytesIO(self.weights)
        try:
            file = self.weights.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.weights}: {error.strerror}") from None
        if file.peek().startswith(b"version https://git-lfs"):
            file.close()
            raise InputError(f"{self.weights} is a Git LFS pointer; run `git lfs pull` there")
        return file


def terms(tenant: Tenant) -> Terms:
    line, token = tenant.as_owner()
    return line.ask("/v1/adapters/terms", Terms, token=token)


def listed(tenant: Tenant) -> list[Listed]:
    line, token = tenant.as_owner()
    if not tenant.store.read().current_record.adapters.present:  # an erased tenant has no key
        return []
    return line.ask("/v1/adapters", Listing, token=token).adapters


def add(tenant: Tenant, name: str, upload: Upload, *, any_base: bool = False) -> Listed:
    """Or replace. Until the record is saved, which comes last, a failure changes nothing."""
    if not re.fullmatch(NAME, name):
        raise InputError(f"an adapter's name is {NAME_RULE}")
    with upload.open() as file:
        offered = terms(tenant)
        config = _spelled_out(upload.config, offered.modules)
        keys = tenant.store.read().keys
        check = name_id([keys.storage_key, *keys.later_storage_keys][-1], name)
        try:
            lead = Manifest(name=name, key_check=check, config=config, any_base=any_base).framed()
        except ValueError:
            raise InputError(f"{CONFIG} holds NaN, infinity, broken text or deep nesting") from None
        stored = _send(tenant, lead, file, offered)
    named = name_id(keys.storage_key, name)
    _change(tenant, lambda holdings: holdings.adding(named, stored.version))
    found = {adapter.id: adapter for adapter in listed(tenant)}
    if _holdings(tenant).version_of(named) != stored.version:
        raise KeyturnError(f"another command has changed {name} meanwhile; try again")
    if found[named].state != "served":
        raise KeyturnError(f"{name} was added, but is not served: {found[named].state}")
    return found[named]


def remove(tenant: Tenant, name: str) -> None:
    """`name` may be the id under which one with a missing file is listed."""
    tenant.visit()  # a removal overrules only what this copy has heard of
    candidates = name_id(tenant.store.read().keys.storage_key, name), name
    named = next((each for each in candidates if each in _holdings(tenant).present), None)
    if named is None:
        raise KeyturnError(f"this tenant has no adapter {name}")
    _change(tenant, lambda holdings: holdings.removing(named))


def _holdings(tenant: Tenant) -> Holdings:
    return tenant.store.read().current_record.adapters


def _change(tenant: Tenant, change: Callable[[Holdings], Holdings]) -> None:
    tenant.store.update(
        lambda mine: mine.with_record(
            mine.current_record.holding(change(mine.current_record.adapters))
        )
    )
    try:
        tenant.visit()
    except Unreachable as error:
        raise Unreachable(
            f"{error}. The change is saved in the key file, and goes with its next command or agent"
        ) from None


def _send(tenant: Tenant, lead: bytes, file: BinaryIO, offered: Terms) -> Stored:
    if (size := file.seek(0, os.SEEK_END)) > offered.max_bytes:
        raise KeyturnError(
            f"the adapter's size is {size:,} bytes, and this appliance takes "
            f"{offered.max_bytes:,} at most"
        )
    file.seek(0)
    body: Iterator[bytes] = chain([lead], iter(partial(file.read, PIECE_BYTES), b""))
    headers = {"content-type": "application/octet-stream", "content-length": str(len(lead) + size)}
    line, token = tenant.as_owner()
    with line.open("POST", "/v1/adapters", body, token, headers) as response:
        return answer_of(response.read(), Stored)


def _spelled_out(config: dict[str, Any], modules: Iterable[str]) -> dict[str, Any]:
    """With each layer's own entry in place of PEFT's patterns, of which the first match counts."""
    config = dict(config)
    for key in "rank_pattern", "alpha_pattern":
        if isinstance(patterns := config.get(key), dict):
            try:
                config[key] = {
                    module: value
                    for pattern, value in reversed(patterns.items())
                    for module in filter(re.compile(rf"(.*\.)?({pattern})$").match, modules)
                }
            except (re.error, OverflowError, RecursionError) as error:
                raise InputError(f"{CONFIG}: `{key}` has a bad pattern: {error}") from None
    return config
