"""An H100, and NVIDIA's part in its evidence: reference manifests and OCSP answers."""

import hashlib
import os
import struct
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.ocsp import OCSPCertStatus, OCSPResponderEncoding, OCSPResponseBuilder
from cryptography.x509.oid import ExtendedKeyUsageOID
from lxml import etree

from keyturn_attestation.simulate.pki import PrivateKey, Signer, certificate, load_key, p384
from keyturn_attestation.verify import nvidia, spdm
from keyturn_attestation.verify.certificates import load, name_of
from keyturn_attestation.verify.rim import HASH, SWID
from keyturn_attestation.verify.spdm import Field

DRIVER = "580.95.05"
VBIOS = "96.00.9F.00.01"
FIRMWARE_ID = hashlib.sha384(b"keyturn simulated GPU firmware").digest()
MEASUREMENTS = {index: hashlib.sha384(bytes([index + 1])).digest() for index in range(64)}
DRIVER_INDEXES = [7, *range(21, 41)]
VBIOS_INDEXES = [*range(7), *range(8, 13)]
OCSP_LIFETIME = timedelta(hours=24)


def create(chip: str = "GH100") -> Signer:
    names = ["Device Identity CA", f"{chip} Identity", f"{chip} Provisioner", f"{chip} BROM"]
    keys, key = {name: p384() for name in names}, p384()
    public = key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    fwid = b"\x30" + _sized(nvidia.FWID_HEADER + FIRMWARE_ID, 1)
    identity = b"\x30\x81" + _sized(b"\x02\x01\x01" + public + fwid, 1)  # version, key and FWID
    extension = x509.UnrecognizedExtension(nvidia.DICE_IDENTITY, identity)
    return Signer.issue({**keys, f"{chip} FMC": key}, [extension])


def create_rim_signer() -> Signer:
    names = ["RIM Root CA", "RIM L2 CA", "RIM L3 CA", "RIM Signer"]
    return Signer.issue({name: p384() for name in names})


def report(
    gpu: Signer,
    nonce: bytes,
    *,
    driver: str = DRIVER,
    vbios: str = VBIOS,
    measurements: Mapping[int, bytes] = MEASUREMENTS,
    fields: Mapping[int, bytes | None] | None = None,
) -> bytes:
    """`fields` replace the usual ones, and None leaves one out."""
    version = bytes.fromhex(vbios.replace(".", ""))
    values: dict[int, bytes | None] = {
        Field.VBIOS_VERSION: version[3::-1] + version[4:] + bytes(3),
        Field.CHIP_SKU: b"882\0",
        Field.PROJECT: b"1010\0",
        Field.PROJECT_SKU: b"0200\0",
        Field.DRIVER_VERSION: driver.encode() + b"\0",
        Field.NVDEC0_STATUS: spdm.ENABLED,
        Field.FIRMWARE_ID: nvidia.firmware_id(load(gpu.chain[0])),
        Field.PROTECTED_PCIE_STATUS: spdm.DISABLED,
        Field.FEATURE_FLAG: bytes(2),
        **(fields or {}),
    }
    opaque = b"".join(
        struct.pack("<H", kind) + _sized(value, 2)
        for kind, value in values.items()
        if value is not None
    )
    record = b"".join(
        bytes([index + 1, spdm.DMTF_SPECIFICATION]) + _sized(b"\x01" + _sized(value, 2), 2)
        for index, value in measurements.items()
    )
    request = spdm.REQUEST_HEADER + nonce + bytes(1)
    response = spdm.RESPONSE_HEADER + bytes([0, 0, len(measurements)]) + _sized(record, 3)
    signed = request + response + os.urandom(spdm.NONCE_SIZE) + _sized(opaque, 2)
    return signed + b"".join(n.to_bytes(spdm.SCALAR_SIZE, "big") for n in gpu.sign(signed))


def driver_rim(rim: Signer, *, version: str = DRIVER) -> bytes:
    return sign_rim(rim, unsigned_rim(version, {n: [MEASUREMENTS[n]] for n in DRIVER_INDEXES}))


def vbios_rim(rim: Signer, *, version: str = VBIOS) -> bytes:
    return sign_rim(rim, unsigned_rim(version, {n: [MEASUREMENTS[n]] for n in VBIOS_INDEXES}))


def unsigned_rim(
    version: str, active: Mapping[int, Sequence[bytes]], product: str = "GH100"
) -> etree._Element:
    namespaces = {"swid": SWID.strip("{}"), "sha384": str(etree.QName(HASH).namespace)}
    tag = etree.Element(f"{SWID}SoftwareIdentity", name=product, nsmap=namespaces)
    etree.SubElement(tag, f"{SWID}Meta", colloquialVersion=version, edition="GPU", product=product)
    payload = etree.SubElement(tag, f"{SWID}Payload")
    for index in MEASUREMENTS:
        values = active.get(index, [bytes(48)])
        attributes = {
            "type": "Measurement",
            "index": str(index),
            "active": str(index in active),
            "alternatives": str(len(values)),
            **{f"{HASH}{n}": value.hex() for n, value in enumerate(values)},
            "size": "48",
        }
        etree.SubElement(payload, f"{SWID}Resource", attributes)
    return tag


def sign_rim(rim: Signer, tag: etree._Element) -> bytes:
    from signxml.algorithms import DigestAlgorithm, SignatureMethod  # slow to import
    from signxml.signer import XMLSigner

    signer = XMLSigner(
        signature_algorithm=SignatureMethod.ECDSA_SHA384,
        digest_algorithm=DigestAlgorithm.SHA384,
    )
    return etree.tostring(signer.sign(tag, key=load_key(rim.key), cert=list(map(load, rim.chain))))


def ocsp_answers(
    gpu: Signer, rim: Signer, issued: datetime, *, revoked: Collection[bytes] = ()
) -> list[bytes]:
    """One for each certificate that needs one. `revoked` holds certificates, as DER."""
    statuses = dict.fromkeys(revoked, OCSPCertStatus.REVOKED)
    return [
        ocsp_answer(signer, subject, issued, status=statuses.get(subject, OCSPCertStatus.GOOD))
        for signer, subjects in ((gpu, gpu.chain[1:-1]), (rim, rim.chain[:-1]))
        for subject in subjects
    ]


def ocsp_answer(
    signer: Signer,
    subject: bytes,
    issued: datetime,
    *,
    status: OCSPCertStatus = OCSPCertStatus.GOOD,
    reason: x509.ReasonFlags = x509.ReasonFlags.key_compromise,
    lifetime: timedelta | None = OCSP_LIFETIME,
    responder: tuple[bytes, PrivateKey] | None = None,
) -> bytes:
    """About `subject`, one of the signer's chain. A `responder` is a certificate and its key."""
    position = signer.chain.index(subject)
    issuer = signer.chain[position + 1]
    der, key = responder or _responder(issuer, signer.issuer_keys[position])
    is_revoked = status is OCSPCertStatus.REVOKED
    builder = OCSPResponseBuilder().add_response(
        load(subject),
        load(issuer),
        hashes.SHA384(),
        status,
        this_update=issued,
        next_update=None if lifetime is None else issued + lifetime,
        revocation_time=issued if is_revoked else None,
        revocation_reason=reason if is_revoked else None,
    )
    builder = builder.responder_id(OCSPResponderEncoding.HASH, load(der)).certificates([load(der)])
    return builder.sign(key, hashes.SHA384()).public_bytes(Encoding.DER)


@lru_cache(maxsize=16)
def _responder(issuer: bytes, issuer_key: bytes) -> tuple[bytes, PrivateKey]:
    name, key = name_of(load(issuer)).removeprefix("Simulated "), p384()
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.OCSP_SIGNING])
    return certificate(f"{name} responder", key, name, load_key(issuer_key), False, [usage]), key


def _sized(data: bytes, length_size: int) -> bytes:
    return len(data).to_bytes(length_size, "little") + data
