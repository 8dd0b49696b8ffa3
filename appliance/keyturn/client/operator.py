"""The operator's key, which signs invites and orders, and never needs to be on the appliance."""

import math
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from keyturn import settings
from keyturn.client.http import appliance_url
from keyturn.client.line import Line
from keyturn.client.verification import read_once
from keyturn.errors import InputError, KeyturnError
from keyturn.files import exists, expand, home, read_json, write_json, write_text
from keyturn.protocol.accounts import (
    MAX_NAMES,
    Assignment,
    Listed,
    Names,
    PlanBook,
    Plans,
    PlansArguments,
    ReinviteArguments,
    Reinvited,
    Removed,
    Tenants,
    TenantsArguments,
)
from keyturn.protocol.invite import Invite, operator_pin
from keyturn.protocol.names import NAME, NAME_RULE
from keyturn.protocol.order import Order, SignedOrder, gateway_id
from keyturn.protocol.signing import Secret, public_key
from keyturn_attestation.claims import Document, Statement
from keyturn_policies.plans import Plan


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
    return invites([(name, plan)], lifetime)[0]


def invites(guests: Iterable[tuple[str, str]], lifetime: float) -> list[str]:
    """A code for each name and plan."""
    key, expiry = read_key(), _expiry(lifetime)
    return [
        Invite(id=secrets.token_hex(16), name=checked(name), plan=checked(plan), exp=expiry).sign(
            key
        )
        for name, plan in guests
    ]


def checked(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"a tenant's or plan's name is {NAME_RULE}; {name[:70]!r} is not")
    return name


class Console:
    """A verified appliance that obeys this `operator.key`. One attestation serves many orders."""

    def __init__(self, url: str, policy: Path) -> None:
        self._key = read_key()
        self.line = Line(appliance_url(url), read_once(policy))
        self.statement = self.line.attested.statement
        if (obeyed := self.statement.operator) != operator_pin(public_key(self._key)):
            self.line.close()
            raise KeyturnError(f"this appliance obeys {obeyed}, not this operator.key")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.line.close()

    def sign(self, command: str, arguments: Document) -> str:
        gateway = gateway_id(self.statement.tls_certificate)
        unsigned = Order(gateway=gateway, command=command, arguments=arguments.model_dump())
        return unsigned.sign(self._key)

    def order[Answer: BaseModel](
        self, command: str, arguments: Document, answer: type[Answer]
    ) -> Answer:
        signed = SignedOrder(order=self.sign(command, arguments))
        return self.line.ask("/v1/operator", answer, signed)

    def tenants(self) -> Iterator[Listed]:
        after = ""
        while page := self.order("tenants", TenantsArguments(after=after), Tenants).tenants:
            yield from page
            after = page[-1].name

    def plans(self, replacement: Mapping[str, Plan] | None = None) -> dict[str, Plan]:
        book = None if replacement is None else PlanBook(dict(replacement)).model_dump_json()
        return self.order("plans", PlansArguments(plans=book), Plans).plans

    def assign(self, name: str, plan: str) -> Assignment:
        return self.order("plan", Assignment(name=checked(name), plan=checked(plan)), Assignment)

    def suspend(self, names: Sequence[str]) -> Names:
        return self.order("suspend", _names(names), Names)

    def resume(self, names: Sequence[str]) -> Names:
        return self.order("resume", _names(names), Names)

    def remove(self, names: Sequence[str]) -> Removed:
        return self.order("remove", _names(names), Removed)

    def reinvite(self, name: str, lifetime: float) -> tuple[str, Reinvited]:
        asked = ReinviteArguments(name=checked(name), invite=secrets.token_hex(16))
        answer = self.order("reinvite", asked, Reinvited)
        moved = answer.tenant.model_dump(include={"name", "plan", "account"})
        return Invite(id=asked.invite, exp=_expiry(lifetime), **moved).sign(self._key), answer


def order[Answer: BaseModel](
    url: str, policy: Path, command: str, arguments: Document, answer: type[Answer]
) -> tuple[Answer, Statement]:
    """Verify the appliance, and have it obey."""
    with Console(url, policy) as console:
        return console.order(command, arguments, answer), console.statement


def _names(names: Sequence[str]) -> Names:
    if not 0 < len(names) <= MAX_NAMES:
        raise InputError(f"name 1 to {MAX_NAMES:,} tenants at a time")
    return Names(names=[checked(name) for name in names])


def _expiry(lifetime: float) -> int:
    return math.ceil(time.time() + lifetime)


def read_key() -> bytes:
    if not exists(path := home() / "operator.key"):
        raise InputError(f"there is no {path}; run `keyturn operator init`, or copy the key here")
    return read_json(path, OperatorKey).key
