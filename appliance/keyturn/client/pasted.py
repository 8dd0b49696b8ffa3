"""Tokens, invites and credentials, as people paste them."""

import re

# What mail, chat, shells, YAML, JSON and editors put into and around a long line.
_PACKAGING = re.compile(
    r"""\\[nr]|[\s\\"'`,<>\ufeff\u00ad\u200b-\u200f\u2060\u2018\u2019\u201c\u201d]"""
)
# A compact JWS. An Ed25519 signature has 86 letters, so words that follow it are not taken in.
_SIGNED = re.compile(r"eyJ[\w-]{0,99}\.eyJ[\w-]++\.[\w-]{86}", re.ASCII)


def unwrapped(text: str) -> str:
    return _PACKAGING.sub("", text)


def signed_in(text: str) -> str:
    """The one whole token or invite in a text. Empty if there is none, or several."""
    found = set(_SIGNED.findall(unwrapped(text)))
    return found.pop() if len(found) == 1 else ""
