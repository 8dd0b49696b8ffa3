"""The operator's key, which signs invites and orders, and never needs to be on the appliance."""

import math
import re
import secrets
import time
from contextlib import closing
from pathlib import Path
from typing import Literal

from keyturn import settings
from keyturn.client.line import Answer, Line
from keyturn.client.verification import read_once
from keyturn.errors import InputError, KeyturnError
from keyturn.files import expand, home, read_json, write_json, write_text
from keyturn.protocol.invite import Invite, operator_pin
from keyturn.protocol.names import NAME, NAME_RULE
from keyturn.protocol.order import Order, SignedOrder, gateway_id
from keyturn.protocol.signing import Secret, public_key
from keyturn_attestation.claims import Document, Statement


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
    expiry = math.ceil(time.time() + lifetime)
    invitation = Invite(id=secrets.token_hex(16), name=name, plan=plan, exp=expiry)
    return invitation.sign(_read_key())


def order(
    url: str, policy: Path, command: str, arguments: Document, answer: type[Answer]
) -> tuple[Answer, Statement]:
    """Verify the appliance, and have it obey."""
    key = _read_key()
    with closing(Line(url, read_once(policy))) as line:
        statement = line.attested.statement
        if statement.operator != operator_pin(public_key(key)):
            raise KeyturnError(f"this appliance obeys {statement.operator}, not this operator.key")
        gateway = gateway_id(statement.tls_certificate)
        unsigned = Order(gateway=gateway, command=command, arguments=arguments.model_dump())
        return line.ask("/v1/operator", answer, SignedOrder(order=unsigned.sign(key))), statement


def _read_key() -> bytes:
    if not (path := home() / "operator.key").exists():
        raise InputError(f"there is no {path}; run `keyturn operator init`, or copy the key here")
    return read_json(path, OperatorKey).key
