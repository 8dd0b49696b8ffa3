"""Collateral from version 4 of Intel's provisioning certification service, or from a PCCS."""

import json
import re
from collections.abc import Hashable
from datetime import datetime
from functools import partial
from urllib.parse import unquote

import httpx2
from cryptography import x509
from pydantic import TypeAdapter
from pydantic_core import from_json

from keyturn_attestation.claims import Roots
from keyturn_attestation.collect.services import Request
from keyturn_attestation.collect.store import Item, Period, Store, crl_period
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import TdxEvidence
from keyturn_attestation.verify import pcs, tdx
from keyturn_attestation.verify.certificates import (
    load,
    name_of,
    parsing,
    read_certificates,
    verify_chain,
)

# For each signed document: its member of the answer, the header of its chain, and its id.
DOCUMENTS = {
    "tcb_info": ("tcbInfo", "TCB-Info-Issuer-Chain", "TDX"),
    "qe_identity": ("enclaveIdentity", "SGX-Enclave-Identity-Issuer-Chain", "TD_QE"),
}

# Each item is stored as its own fields of dcap-qvl's JSON.
_FIELDS = TypeAdapter(dict[str, str])


class Platform:
    def __init__(self, bare: TdxEvidence) -> None:
        self._fmspc, self._authority = tdx.platform_unverified(bare.quote)

    @property
    def identity(self) -> Hashable:
        return self._fmspc, self._authority

    def gather(self, store: Store, roots: Roots) -> dict[str, object]:
        def document(field: str, name: str, path: str) -> Item:
            return Item(
                f"intel-{name}.json",
                Request("intel_pcs", f"/tdx/certification/v4/{path}"),
                partial(self._verify_document, field, roots),
                partial(_extract_document, field),
            )

        crl_path = f"/sgx/certification/v4/pckcrl?ca={self._authority}&encoding=der"
        pck_crl = Item(
            f"intel-{self._authority}-crl.json",
            Request("intel_pcs", crl_path),
            partial(self._verify_pck_crl, roots),
            _extract_pck_crl,
        )

        def verify_root_crl(der: bytes, at: datetime) -> Period:
            chain, _ = _open(store.get(pck_crl), roots, at, "pck_crl")
            return crl_period(der, chain[-1], at)

        items = [
            document("tcb_info", f"tcb-{self._fmspc}", f"tcb?fmspc={self._fmspc}"),
            document("qe_identity", "qe-identity", "qe/identity"),
            pck_crl,
            Item(
                "intel-root-crl.der",
                Request("intel_root_crl"),
                verify_root_crl,
                lambda answer: _der(answer.content),
            ),
        ]
        *parts, root_crl = store.get_all(items)
        fields = {name: text for part in parts for name, text in json.loads(part).items()}
        for name in fields:
            if name.endswith("_issuer_chain"):  # tenants allow nothing between certificates
                fields[name] = pcs.to_pem(list(map(load, read_certificates(fields[name].encode()))))
        return {"collateral": json.dumps(fields | {"root_ca_crl": root_crl.hex()})}

    def _verify_document(self, field: str, roots: Roots, stored: bytes, at: datetime) -> Period:
        with parsing("Intel's document"):
            chain, (text, signature) = _open(stored, roots, at, field, f"{field}_signature")
            issued = pcs.verify_signed(
                "Intel's document", pcs.Issued, text, bytes.fromhex(signature), chain, at
            )
            found = issued.id, json.loads(text).get("fmspc", self._fmspc).lower()
        if found != (expected := (DOCUMENTS[field][2], self._fmspc)):
            raise InvalidEvidence(f"expected a document for {expected}, found one for {found}")
        return Period(issued.issue_date, issued.next_update)

    def _verify_pck_crl(self, roots: Roots, stored: bytes, at: datetime) -> Period:
        with parsing("Intel's CRL"):
            (issuer, *_), (crl,) = _open(stored, roots, at, "pck_crl")
            if not name_of(issuer).endswith(f"{self._authority.title()} CA"):
                raise InvalidEvidence(f"the CRL is that of {name_of(issuer)!r}")
            return crl_period(bytes.fromhex(crl), issuer, at)


def _open(
    stored: bytes, roots: Roots, at: datetime, *names: str
) -> tuple[list[x509.Certificate], list[str]]:
    """The verified chain, and the named fields. A stray field could mask another item's."""
    fields = _FIELDS.validate_json(stored)
    pem = fields.pop(f"{names[0]}_issuer_chain").encode()
    if fields.keys() != set(names):
        raise InvalidEvidence(f"it does not hold just Intel's {names[0]}")
    return verify_chain(read_certificates(pem), roots.intel, at), [fields[name] for name in names]


def _extract_document(field: str, answer: httpx2.Response) -> bytes:
    """The signature covers the member's very text, so it is cut out and never written anew."""
    member, header, _ = DOCUMENTS[field]
    signature = str(from_json(answer.content)["signature"])  # this also bounds the nesting
    text = answer.content.decode()
    if not (key := re.search(rf'"{member}"\s*:\s*', text)):
        raise InvalidEvidence(f"the answer has no {member}")
    _, end = json.JSONDecoder().raw_decode(text, key.end())
    fields = {
        field: text[key.end() : end],
        f"{field}_signature": signature,
        f"{field}_issuer_chain": unquote(answer.headers[header]),
    }
    return _FIELDS.dump_json(fields)


def _extract_pck_crl(answer: httpx2.Response) -> bytes:
    chain = unquote(answer.headers["SGX-PCK-CRL-Issuer-Chain"])
    return _FIELDS.dump_json({"pck_crl": _der(answer.content).hex(), "pck_crl_issuer_chain": chain})


def _der(crl: bytes) -> bytes:
    """A PCCS gives hex where Intel gives DER."""
    return bytes.fromhex(crl.decode()) if crl.startswith(b"30") else crl
