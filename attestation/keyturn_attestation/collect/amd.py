"""Collateral from AMD's key distribution service (publication 57230)."""

from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from urllib.parse import urlencode

from keyturn_attestation.claims import Product, Roots, SnpClaims
from keyturn_attestation.collect.services import Request
from keyturn_attestation.collect.store import Item, Period, Store, crl_period, now, period_of
from keyturn_attestation.errors import CollectionFailed, InvalidEvidence
from keyturn_attestation.evidence import AzureEvidence, SnpEvidence
from keyturn_attestation.verify import azure, snp
from keyturn_attestation.verify.certificates import load, name_of, read_certificates, verify_chain

PARAMETERS = {
    "fmc": "fmcSPL",
    "bootloader": "blSPL",
    "tee": "teeSPL",
    "snp": "snpSPL",
    "microcode": "ucodeSPL",
}


class Chip:
    """`bare.chain` is empty, or the leaf that the host gave."""

    def __init__(self, bare: SnpEvidence | AzureEvidence) -> None:
        self._report = bare.report if bare.platform == "snp" else azure.snp_report(bare.hcl_report)
        self._offered = bare.chain[:1]
        # Version 2 names no product. Turin's chip ids are short; otherwise we can only try.
        chip_id = self._report[snp.CHIP_ID]
        is_short = any(chip_id) and not any(chip_id[8:])
        guesses: list[Product] = ["turin"] if is_short else ["genoa", "milan"]
        readings = (snp.parse_unverified(self._report, guess) for guess in guesses)
        self._candidates = list({claims.product: claims for claims in readings}.values())

    @property
    def identity(self) -> Hashable:
        return _vcek_path(self._candidates[0]), self._candidates[0].signer, *self._offered

    def gather(self, store: Store, roots: Roots) -> dict[str, object]:
        products = [_Product(claims, self._report, store, roots) for claims in self._candidates]
        failures = []
        for product in sorted(products, key=lambda each: not each.is_known(self._offered)):
            try:
                return product.gather(self._offered)
            except CollectionFailed as error:
                failures.append(str(error))
        raise CollectionFailed("; or ".join(dict.fromkeys(failures)))


class _Product:
    """What a report needs, supposing that it is from this product."""

    def __init__(self, claims: SnpClaims, report: bytes, store: Store, roots: Roots) -> None:
        self._claims, self._report, self._store, self._roots = claims, report, store, roots
        stem = f"amd-{claims.product}-{claims.signer}"
        levels = "-".join(map(str, claims.tcb["reported"].values()))
        self._chain, self._crl, self._vcek = (
            Item(f"{stem}-{name}", Request("amd_kds", path), verify)
            for name, path, verify in (
                ("chain.pem", f"{_base(claims)}/cert_chain", self._verify_authorities),
                ("crl.der", f"{_base(claims)}/crl", self._verify_crl),
                (f"{claims.chip_id[:16]}-{levels}.der", _vcek_path(claims), self._verify_leaf),
            )
        )

    def is_known(self, offered: list[bytes]) -> bool:
        with suppress(InvalidEvidence, ValueError):
            if offered and self._claims.product in load(offered[0]).issuer.rfc4514_string().lower():
                return True
        return self._store.has(self._vcek)

    def gather(self, offered: list[bytes]) -> dict[str, object]:
        may_ask = self._claims.signer == "vcek" and any(snp.hardware_id(self._claims))
        own = [self._vcek] if may_ask and not offered else []
        authorities, crl, *_ = self._store.get_all([self._chain, self._crl, *own])
        try:
            if not offered:
                raise InvalidEvidence("it gave none")
            self._verify_leaf(leaf := offered[0], now())
        except InvalidEvidence as error:  # hosts keep stale certificates after an upgrade
            if not may_ask:
                raise CollectionFailed(
                    "with a VLEK or a masked chip id, only the host can give the certificate, "
                    f"and {error}"
                ) from None
            leaf = self._store.get(self._vcek)
        return {"chain": [leaf, *read_certificates(authorities)], "crl": crl}

    def _authorities(self) -> list[bytes]:
        return read_certificates(self._store.get(self._chain))

    def _verify_authorities(self, pem: bytes, at: datetime) -> Period:
        chain = verify_chain(read_certificates(pem), self._roots.amd, at)
        expected = f"SEV-{'VLEK-' * (self._claims.signer == 'vlek')}{self._claims.product.title()}"
        if len(chain) != 2 or not name_of(chain[0]).endswith(expected):
            raise InvalidEvidence(f"expected {expected} and its root, found {name_of(chain[0])!r}")
        return period_of(chain)

    def _verify_crl(self, der: bytes, at: datetime) -> Period:
        return crl_period(der, load(self._authorities()[-1]), at)

    def _verify_leaf(self, der: bytes, at: datetime) -> Period:
        evidence = SnpEvidence(report=self._report, chain=[der, *self._authorities()])
        for check in snp.verify(evidence, None, self._roots, at)[0]:
            if check.passed is False:
                raise InvalidEvidence(check.detail)
        return period_of([load(der)])


def _base(claims: SnpClaims) -> str:
    return f"/{claims.signer}/v1/{claims.product.title()}"


def _vcek_path(claims: SnpClaims) -> str:
    levels = {PARAMETERS[name]: level for name, level in claims.tcb["reported"].items()}
    return f"{_base(claims)}/{snp.hardware_id(claims).hex()}?{urlencode(levels)}"
