"""Invites, which the operator signs offline."""

from typing import Annotated, Literal

from pydantic import Field

from keyturn.protocol.signing import Signed

NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
NAME_RULE = "1 to 64 letters, digits, dots, dashes or underscores, starting with a letter or digit"
Name = Annotated[str, Field(pattern=f"^{NAME}$")]


class Invite(Signed):
    kind = "keyturn-invite"

    version: Literal[1] = 1
    id: str
    name: Name
    plan: Name
    exp: int


def operator_pin(key: bytes) -> str:
    """The operator's public key, as settings, statements and policies spell it."""
    return f"ed25519:{key.hex()}"


def operator_key(pin: str) -> bytes:
    return bytes.fromhex(pin.removeprefix("ed25519:"))
