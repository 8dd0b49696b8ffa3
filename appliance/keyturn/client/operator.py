"""The operator's key, which signs invites and never needs to be on the appliance."""

import math
import re
import secrets
import time
from typing import Literal

from keyturn import settings
from keyturn.errors import InputError
from keyturn.files import expand, home, read_json, write_json, write_text
from keyturn.protocol.invite import NAME, NAME_RULE, Invite, operator_pin
from keyturn.protocol.signing import Secret, public_key
from keyturn_attestation.claims import Document


class OperatorKey(Document):
    version: Literal[1] = 1
    key: Secret


def init(model: str) -> dict[str, str]:
    """Write the settings, and a key unless there is one."""
    key_path, settings_path = home() / "operator.key", home() / "appliance.toml"
    if settings_path.exists():
        raise InputError(f"{settings_path} exists already; edit it, or choose another KEYTURN_HOME")
    if not (model.strip() and model.isprintable()):
        raise InputError("--model takes a Hugging Face name or a folder")
    if (folder := expand(model)).is_dir():
        model = str(folder.resolve())
    elif settings.is_path(model):
        raise InputError(f"the model's folder, {model}, does not exist")

    if not key_path.exists():
        write_json(key_path, OperatorKey(key=secrets.token_bytes(32)))
    pin = operator_pin(public_key(read_json(key_path, OperatorKey).key))
    write_text(settings_path, settings.template(model, pin))
    return {"key": str(key_path), "settings": str(settings_path), "operator": pin}


def invite(name: str, plan: str, lifetime: float) -> str:
    if not (re.fullmatch(NAME, name) and re.fullmatch(NAME, plan)):
        raise InputError(f"a tenant's or plan's name is {NAME_RULE}")
    if not (path := home() / "operator.key").exists():
        raise InputError(f"there is no {path}; run `keyturn operator init`")
    expiry = math.ceil(time.time() + lifetime)
    invitation = Invite(id=secrets.token_hex(16), name=name, plan=plan, exp=expiry)
    return invitation.sign(read_json(path, OperatorKey).key)
