"""Evidence in the real SEV-SNP and NVIDIA formats, under throw-away roots. It protects nothing."""

import hashlib
import os
import struct
from datetime import UTC, datetime
from typing import Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from pydantic import Field

from keyturn_attestation import nvidia, snp
from keyturn_attestation.certificates import fingerprint
from keyturn_attestation.claims import Document, Roots
from keyturn_attestation.evidence import SignedReport

MEASUREMENT = hashlib.sha384(b"keyturn simulated image").digest()

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


class Device(Document):
    key: bytes = Field(repr=False)
    chain: list[bytes]

    @classmethod
    def issue(cls, keys: dict[str, PrivateKey]) -> Self:
        """A device whose chain has these names and keys, root first. Only the leaf's is kept."""
        chain: list[bytes] = []
        issuer, leaf = next(iter(keys)), next(reversed(keys))
        for name, key in keys.items():
            chain.insert(0, _certificate(name, key, issuer, keys[issuer], ca=name != leaf))
            issuer = name
        der = keys[leaf].private_bytes(
            serialization.Encoding.DER,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return cls(key=der, chain=chain)

    def sign(self, data: bytes) -> tuple[int, int]:
        key = serialization.load_der_private_key(self.key, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return decode_dss_signature(key.sign(data, ec.ECDSA(hashes.SHA384())))


class Simulator(Document):
    """A CPU and a GPU. Save it as JSON to keep its roots across restarts."""

    version: Literal[1] = 1
    cpu: Device
    gpu: Device

    @classmethod
    def create(cls) -> Self:
        def p384() -> PrivateKey:
            return ec.generate_private_key(ec.SECP384R1())

        ark, ask = (rsa.generate_private_key(65537, 4096) for _ in range(2))
        gpu_names = ("GPU root", "GPU identity", "GPU provisioner", "GPU boot ROM", "GPU leaf")
        return cls(
            cpu=Device.issue({"ARK": ark, "ASK": ask, "VCEK": p384()}),
            gpu=Device.issue({name: p384() for name in gpu_names}),
        )

    @property
    def roots(self) -> Roots:
        return Roots(
            amd=frozenset({fingerprint(self.cpu.chain[-1])}),
            nvidia=frozenset({fingerprint(self.gpu.chain[-1])}),
            simulated=True,
        )

    def cpu_report(self, report_data: bytes) -> SignedReport:
        report = bytearray(snp.SIZE)
        report[snp.VERSION] = struct.pack("<I", 3)
        report[snp.POLICY] = struct.pack("<Q", snp.POLICY_SMT | snp.POLICY_RESERVED)
        report[snp.ALGORITHM] = struct.pack("<I", snp.ECDSA_P384_SHA384)
        report[snp.REPORT_DATA] = report_data
        report[snp.MEASUREMENT] = MEASUREMENT
        report[snp.CPUID] = bytes([0x19, 0x11, 0x01])  # Genoa
        report[snp.CHIP_ID] = hashlib.sha512(self.cpu.chain[0]).digest()
        return self.sign_cpu_report(report)

    def sign_cpu_report(self, report: bytearray) -> SignedReport:
        r, s = self.cpu.sign(bytes(report[snp.SIGNED]))
        report[snp.SIGNATURE_R] = r.to_bytes(72, "little")
        report[snp.SIGNATURE_S] = s.to_bytes(72, "little")
        return SignedReport(report=bytes(report), chain=self.cpu.chain)

    def gpu_report(self, nonce: bytes) -> SignedReport:
        blocks = [
            struct.pack("<BBHBH", index, 1, 51, 1, 48) + hashlib.sha384(bytes([index])).digest()
            for index in range(1, 65)
        ]
        fields = {
            nvidia.DRIVER_VERSION: b"580.95.05\0",
            nvidia.VBIOS_VERSION: bytes.fromhex("009f009601000000"),
        }
        opaque = b"".join(struct.pack("<H", kind) + _sized(fields[kind], 2) for kind in fields)
        request = nvidia.REQUEST_HEADER + nonce + bytes(1)
        response = nvidia.RESPONSE_HEADER + bytes([0, 0, len(blocks)])
        response += _sized(b"".join(blocks), 3) + os.urandom(nvidia.NONCE_SIZE) + _sized(opaque, 2)
        scalars = self.gpu.sign(request + response)
        signature = b"".join(scalar.to_bytes(nvidia.SCALAR_SIZE, "big") for scalar in scalars)
        return SignedReport(report=request + response + signature, chain=self.gpu.chain)


def _sized(data: bytes, length_size: int) -> bytes:
    return len(data).to_bytes(length_size, "little") + data


def _certificate(name: str, key: PrivateKey, issuer: str, signer: PrivateKey, ca: bool) -> bytes:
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
    pss = padding.PSS(padding.MGF1(hashes.SHA384()), salt_length=48)
    return (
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
        .sign(
            signer,
            hashes.SHA384(),
            rsa_padding=pss if isinstance(signer, rsa.RSAPrivateKey) else None,
        )
        .public_bytes(serialization.Encoding.DER)
    )
