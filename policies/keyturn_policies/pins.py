"""How pins are typed, and how they are compared."""

import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from keyturn_attestation.claims import Check, version_order


def spelled(pattern: str, description: str) -> AfterValidator:
    def normalise(text: str) -> str:
        pin = text.strip().lower()
        if not re.fullmatch(pattern, pin):
            raise ValueError(f"should be {description}")
        return pin

    return AfterValidator(normalise)


Model = Annotated[
    str, spelled(r"sha256:[0-9a-f]{64}\+names:[0-9a-f]{32}", "sha256:<64 hex>+names:<32 hex>")
]
Operator = Annotated[str, spelled("ed25519:[0-9a-f]{64}", "ed25519: and 64 hex digits")]
Settings = Annotated[str, spelled("sha256:[0-9a-f]{64}", "sha256: and 64 hex digits")]
Fingerprint = Annotated[str, spelled("[0-9a-f]{64}", "a fingerprint of 64 hex digits")]
Digest384 = Annotated[str, spelled("[0-9a-f]{96}", "96 hex digits")]
# Zeros stand for no ID key, and for a masked chip id, which any guest can show.
IdKey = Annotated[str, spelled("(?!0+$)[0-9a-f]{96}", "96 hex digits, not all zeros")]
ChipId = Annotated[
    str,
    spelled("(?!0+$)([0-9a-f]{16}|[0-9a-f]{128})", "128 hex digits (16 on Turin), not all zeros"),
]


def one_of(name: str, found: str, accepted: Sequence[str]) -> Check:
    if found in accepted:
        return Check(name, True, found)
    return Check(name, False, f"expected {' or '.join(accepted)}, found {found}")


def at_least(name: str, found: str | int, minimum: str | int) -> Check:
    if version_order(str(found)) >= version_order(str(minimum)):
        return Check(name, True, str(found))
    return Check(name, False, f"expected {minimum} or later, found {found}")


def off(name: str, allowed: bool) -> Check:
    return one_of(name, "allowed" if allowed else "off", ["off"])
