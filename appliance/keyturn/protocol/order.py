"""Orders, with which the operator manages a running appliance."""

import hashlib
from typing import Literal

from pydantic import JsonValue

from keyturn.errors import ApiError, stale_statement
from keyturn.protocol.limits import Limit
from keyturn.protocol.signing import BadSignature, Signed
from keyturn_attestation.claims import Document

ORDER = Limit(size=1 << 19, values=10, containers=10)


class Order(Signed):
    kind = "keyturn-order"

    version: Literal[1] = 1
    gateway: str  # no other appliance obeys it, nor this one after a restart
    command: str
    arguments: dict[str, JsonValue] = {}


class SignedOrder(Document):
    order: str

    def verify(self, operator: bytes, tls_certificate: bytes) -> Order:
        try:
            order = Order.verify(self.order, operator)
        except BadSignature:
            raise ApiError(401, "invalid_signature", "The operator's signature fails.") from None
        if order.gateway != gateway_id(tls_certificate):
            raise stale_statement()
        return order


class SharingArguments(Document):
    pooling: bool | None = None  # None only asks


class Pooling(Document):
    """The answer to a `sharing` order."""

    pooling: bool


def gateway_id(tls_certificate: bytes) -> str:
    return hashlib.sha256(tls_certificate).hexdigest()
