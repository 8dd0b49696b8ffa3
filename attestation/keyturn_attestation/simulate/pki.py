"""Throw-away certificate chains, and the keys behind them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from pydantic import Field

from keyturn_attestation.claims import Document
from keyturn_attestation.verify.certificates import fingerprint

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


class Signer(Document):
    """A leaf's key and chain, and its issuers' keys, which sign revocation data."""

    key: bytes = Field(repr=False)
    chain: list[bytes]
    issuer_keys: list[bytes] = Field(default=[], repr=False)  # in the chain's order

    @classmethod
    def issue(
        cls, keys: Mapping[str, PrivateKey], extensions: Sequence[x509.ExtensionType] = ()
    ) -> Self:
        """A chain with these names and keys, root first. The extensions are the leaf's."""
        chain: list[bytes] = []
        issuer, *_, leaf = keys
        for name, key in keys.items():
            extras = extensions if name == leaf else ()
            chain.insert(0, certificate(name, key, issuer, keys[issuer], name != leaf, extras))
            issuer = name
        leaf_key, *issuer_keys = map(dump_key, reversed(list(keys.values())))
        return cls(key=leaf_key, chain=chain, issuer_keys=issuer_keys)

    @property
    def root(self) -> frozenset[str]:
        return frozenset({fingerprint(self.chain[-1])})

    def sign(self, data: bytes) -> tuple[int, int]:
        key = load_key(self.key)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return decode_dss_signature(key.sign(data, ec.ECDSA(hashes.SHA384())))


def p384() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def dump_key(key: PrivateKey) -> bytes:
    return key.private_bytes(
        formats.Encoding.DER, formats.PrivateFormat.PKCS8, formats.NoEncryption()
    )


@lru_cache(maxsize=64)
def load_key(der: bytes) -> PrivateKey:
    key = formats.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)
    assert isinstance(key, PrivateKey)
    return key


def padding_for(key: PrivateKey) -> padding.PSS | None:
    """As AMD signs."""
    pss = padding.PSS(padding.MGF1(hashes.SHA384()), salt_length=48)
    return pss if isinstance(key, rsa.RSAPrivateKey) else None


def certificate(
    name: str,
    key: PrivateKey,
    issuer: str,
    signer: PrivateKey,
    ca: bool,
    extensions: Sequence[x509.ExtensionType] = (),
) -> bytes:
    """Names are common names, and get "Simulated" in front."""
    usage = x509.KeyUsage(
        digital_signature=not ca,
        key_cert_sign=ca,
        crl_sign=ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN=Simulated {issuer}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=Simulated {name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
            not_valid_after=datetime(2100, 1, 1, tzinfo=UTC),
        )
        .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    signed = builder.sign(signer, hashes.SHA384(), rsa_padding=padding_for(signer))
    return signed.public_bytes(formats.Encoding.DER)
