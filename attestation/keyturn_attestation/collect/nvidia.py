"""Collateral from NVIDIA's RIM service and OCSP responder."""

import base64
import hashlib
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from functools import partial

from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.ocsp import OCSPCertStatus
from pydantic_core import from_json

from keyturn_attestation.claims import Roots
from keyturn_attestation.collect.services import Request
from keyturn_attestation.collect.store import Item, Period, Store, current, period_of
from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.evidence import GpuEvidence
from keyturn_attestation.verify import nvidia, ocsp, rim, spdm
from keyturn_attestation.verify.certificates import load, name_of


class Gpu:
    def __init__(self, bare: GpuEvidence) -> None:
        report, self._chain = spdm.parse_unverified(bare.report), bare.chain
        ids = nvidia.rim_ids(report, bare.chain)
        self._versions = dict(zip(ids, (report.driver, report.vbios), strict=True))

    @property
    def identity(self) -> Hashable:
        return *self._versions, *self._chain

    def gather(self, store: Store, roots: Roots) -> dict[str, object]:
        manifests = [_rim(name, version, roots) for name, version in self._versions.items()]
        needed = ocsp.pairs(self._chain, device=True)
        for manifest in manifests:
            with suppress(CollectionFailed):  # named below, with whatever else is lacking
                needed += ocsp.pairs(rim.chain_of(store.get(manifest)), device=False)
        driver, vbios, *answers = store.get_all([*manifests, *map(_ocsp, dict.fromkeys(needed))])
        return {"driver_rim": driver, "vbios_rim": vbios, "ocsp": answers}


def _rim(name: str, version: str, roots: Roots) -> Item:
    def verify(xml: bytes, at: datetime) -> Period:
        found = rim.verify(xml, roots.nvidia_rim, at)
        if found.version.upper() != version:
            raise InvalidEvidence(f"expected the RIM for {version}, found {found.version}")
        return period_of(map(load, found.chain))

    return Item(
        f"{name}.xml",
        Request("nvidia_rim", f"/v1/rim/{name}"),
        verify,
        lambda answer: base64.b64decode(from_json(answer.content)["rim"]),
    )


def _ocsp(pair: ocsp.Pair) -> Item:
    """With no nonce, since tenants see the answer later and judge it by its dates."""
    request = ocsp.request(*pair).public_bytes(Encoding.DER)
    name = f"nvidia-ocsp-{hashlib.sha256(request).hexdigest()[:16]}.der"
    return Item(name, Request("nvidia_ocsp", "/", request), partial(_verify_answer, pair))


def _verify_answer(pair: ocsp.Pair, der: bytes, at: datetime) -> Period:
    for entry in ocsp.signed_entries(pair, [der], at):
        if entry.certificate_status is not OCSPCertStatus.UNKNOWN:
            return current("the OCSP answer", entry.this_update_utc, entry.next_update_utc, at)
    raise InvalidEvidence(f"the answer says neither good nor revoked of {name_of(pair[0])!r}")
