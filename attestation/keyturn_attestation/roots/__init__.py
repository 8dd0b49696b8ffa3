"""The vendors' trust anchors."""

from functools import cache
from importlib.resources import files
from typing import get_args

from keyturn_attestation.claims import Product, Roots
from keyturn_attestation.verify.certificates import fingerprint, read_certificates


def shipped(name: str) -> list[bytes]:
    return read_certificates((files(__name__) / f"{name}.pem").read_bytes())


@cache
def vendor_roots() -> Roots:
    def pins(*names: str) -> frozenset[str]:
        return frozenset(fingerprint(shipped(name)[0]) for name in names)

    return Roots(
        amd=pins(*(f"amd-{product}" for product in get_args(Product))),
        intel=pins("intel"),
        nvidia=pins("nvidia-device"),
        nvidia_rim=pins("nvidia-rim"),
        simulated=False,
    )


def amd_authorities() -> list[bytes]:
    """Each product's ARK, ASK and ASVK."""
    names = (
        f"amd-{product}{end}" for product in get_args(Product) for end in ("", "-intermediates")
    )
    return [certificate for name in names for certificate in shipped(name)]
