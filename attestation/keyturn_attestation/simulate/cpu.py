"""A Genoa chip, and AMD's part in its evidence."""

import hashlib
import struct
from collections.abc import Collection
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding

from keyturn_attestation.simulate.pki import (
    Signer,
    dump_key,
    load_key,
    p384,
    padding_for,
)
from keyturn_attestation.verify import snp
from keyturn_attestation.verify.certificates import load

MEASUREMENT = hashlib.sha384(b"keyturn simulated image").digest()
TCB = {"bootloader": 10, "tee": 0, "snp": 27, "microcode": 86}
CRL_LIFETIME = timedelta(days=45)


def create() -> Signer:
    ark, ask = (rsa.generate_private_key(65537, 4096) for _ in range(2))
    key = p384()
    values = {name: bytes([2, 1, level]) for name, level in TCB.items()}
    values["chip id"] = hashlib.sha512(dump_key(key)).digest()
    extensions = [x509.UnrecognizedExtension(snp.EXTENSIONS[name], values[name]) for name in values]
    return Signer.issue({"ARK-Genoa": ark, "SEV-Genoa": ask, "SEV-VCEK": key}, extensions)


def unsigned_report(chip: Signer, report_data: bytes) -> bytearray:
    report = bytearray(snp.SIZE)
    report[snp.VERSION] = struct.pack("<I", 5)
    report[snp.MITIGATIONS["launch"]] = report[snp.MITIGATIONS["current"]] = struct.pack("<Q", 0b10)
    report[snp.POLICY] = struct.pack("<Q", snp.POLICY_SMT | snp.POLICY_RESERVED)
    report[snp.ALGORITHM] = struct.pack("<I", snp.ECDSA_P384_SHA384)
    report[snp.PLATFORM_INFO] = struct.pack("<Q", snp.ALIAS_CHECK_COMPLETE)
    report[snp.REPORT_DATA] = report_data
    report[snp.MEASUREMENT] = MEASUREMENT
    report[snp.CPUID] = bytes([0x19, 0x11, 0x01])
    report[snp.CHIP_ID] = hashlib.sha512(chip.key).digest()
    for start in snp.TCBS.values():
        for component, at in snp.TCB_LAYOUTS["genoa"].items():
            report[start + at] = TCB[component]
    return report


def sign_report(chip: Signer, report: bytearray) -> bytes:
    r, s = chip.sign(bytes(report[snp.SIGNED]))
    report[snp.SIGNATURE_R] = r.to_bytes(72, "little")
    report[snp.SIGNATURE_S] = s.to_bytes(72, "little")
    return bytes(report)


def crl(chip: Signer, issued: datetime, revoked: Collection[int] = ()) -> bytes:
    ark = load_key(chip.issuer_keys[-1])
    builder = x509.CertificateRevocationListBuilder(
        issuer_name=load(chip.chain[-1]).subject,
        last_update=issued,
        next_update=issued + CRL_LIFETIME,
        revoked_certificates=[
            x509.RevokedCertificateBuilder(serial, issued).build() for serial in revoked
        ],
    )
    signed = builder.sign(ark, hashes.SHA384(), rsa_padding=padding_for(ark))
    return signed.public_bytes(Encoding.DER)
