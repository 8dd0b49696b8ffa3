"""Invites, which the operator signs offline."""

from typing import Literal

from keyturn.protocol.names import Name
from keyturn.protocol.signing import Signed


class Invite(Signed):
    kind = "keyturn-invite"

    version: Literal[1] = 1
    id: str
    name: Name
    plan: Name
    exp: int
    account: str | None = None  # a reinvite: the new key takes this account over


def operator_pin(key: bytes) -> str:
    """The operator's public key, as settings, statements and policies spell it."""
    return f"ed25519:{key.hex()}"


def operator_key(pin: str) -> bytes:
    return bytes.fromhex(pin.removeprefix("ed25519:"))
