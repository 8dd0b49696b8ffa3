"""A throw-away Sigstore: a certificate authority, its certificate log, and a one-entry Rekor."""

import base64
import hashlib
import json
import struct
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

NOW = datetime(2026, 1, 1, tzinfo=UTC)
ECDSA = ec.ECDSA(hashes.SHA256())
MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
IN_TOTO = "application/vnd.in-toto+json"
CA_NAME = x509.Name.from_rfc4514_string("CN=Test Fulcio")


def b64(data):
    return base64.b64encode(data).decode()


def sha256(data):
    return hashlib.sha256(data).digest()


def p256():
    return ec.generate_private_key(ec.SECP256R1())


def public(key, encoding=Encoding.DER):
    return key.public_key().public_bytes(encoding, PublicFormat.SubjectPublicKeyInfo)


def content(artifact, sign, dsse, payload_type=IN_TOTO):
    """The part of a bundle that holds the signature."""
    if not dsse:
        return {"messageSignature": {"signature": b64(sign(artifact))}}
    subject = {"name": "release.json", "digest": {"sha256": sha256(artifact).hex()}}
    payload = json.dumps({"_type": "https://in-toto.io/Statement/v1", "subject": [subject]})
    signed = f"DSSEv1 {len(payload_type)} {payload_type} {len(payload)} {payload}".encode()
    envelope = {"payload": b64(payload.encode()), "payloadType": payload_type}
    return {"dsseEnvelope": envelope | {"signatures": [{"sig": b64(sign(signed))}]}}


def bundle(material, signed):
    return json.dumps({"mediaType": MEDIA_TYPE, "verificationMaterial": material} | signed).encode()


class Sigstore:
    def __init__(self):
        self.ca, self.certificate_log, self.rekor = p256(), p256(), p256()

    def trusted_root(self):
        since = {"start": "2025-01-01T00:00:00Z"}

        def log(key):
            details = {"keyDetails": "PKIX_ECDSA_P256_SHA_256", "validFor": since}
            return {
                "baseUrl": "http://127.0.0.1",
                "hashAlgorithm": "SHA2_256",
                "publicKey": {"rawBytes": b64(public(key)), **details},
                "logId": {"keyId": b64(sha256(public(key)))},
            }

        root = self._builder(CA_NAME, self.ca, ca=True).sign(self.ca, hashes.SHA256())
        authority = {
            "subject": {"organization": "test", "commonName": "Test Fulcio"},
            "uri": "http://127.0.0.1",
            "certChain": {"certificates": [{"rawBytes": b64(root.public_bytes(Encoding.DER))}]},
            "validFor": since,
        }
        return json.dumps(
            {
                "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
                "tlogs": [log(self.rekor)],
                "ctlogs": [log(self.certificate_log)],
                "certificateAuthorities": [authority],
                "timestampAuthorities": [],
            }
        )

    def sign(self, artifact, name, issuer, dsse=False, delay=0, repository=None):
        """`delay` is the seconds between the certificate's issue and the log's entry."""
        key = p256()
        certificate = self._certify(key, name, issuer, repository)
        pem = b64(certificate.public_bytes(Encoding.PEM))
        signed = content(artifact, lambda data: key.sign(data, ECDSA), dsse)
        if envelope := signed.get("dsseEnvelope"):
            spec = {
                "payloadHash": _hash(base64.b64decode(envelope["payload"])),
                "envelopeHash": _hash(json.dumps(envelope).encode()),
                "signatures": [{"signature": envelope["signatures"][0]["sig"], "verifier": pem}],
            }
        else:
            signature = signed["messageSignature"]["signature"]
            spec = {
                "data": {"hash": _hash(artifact)},
                "signature": {"content": signature, "publicKey": {"content": pem}},
            }
        entry = self._log("dsse" if dsse else "hashedrekord", spec, int(NOW.timestamp()) + delay)
        der = b64(certificate.public_bytes(Encoding.DER))
        return bundle({"certificate": {"rawBytes": der}, "tlogEntries": [entry]}, signed)

    def _builder(self, subject, key, ca):
        usage = x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False)
        end = NOW + (timedelta(days=365) if ca else timedelta(minutes=10))
        authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.ca.public_key())
        return (
            x509.CertificateBuilder(CA_NAME, subject, key.public_key(), 1 + ca, NOW, end)
            .add_extension(usage, critical=True)
            .add_extension(x509.BasicConstraints(ca, None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(authority, critical=False)
        )

    def _certify(self, key, name, issuer, repository):
        names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(name)])
        builder = (
            self._builder(x509.Name([]), key, ca=False)
            .add_extension(names, critical=True)
            .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CODE_SIGNING]), False)
            .add_extension(_extension("1.3.6.1.4.1.57264.1.1", issuer.encode()), critical=False)
        )
        if repository:
            text = b"\x0c" + _sized(repository.encode(), 1)
            builder = builder.add_extension(_extension("1.3.6.1.4.1.57264.1.12", text), False)
        # The certificate log's signed timestamp, as in RFC 6962.
        body = builder.sign(self.ca, hashes.SHA256()).tbs_certificate_bytes
        time = struct.pack(">Q", int(NOW.timestamp() * 1000))
        entry = b"\0\1" + sha256(public(self.ca)) + _sized(body, 3)
        signature = self.certificate_log.sign(b"\0\0" + time + entry + b"\0\0", ECDSA)
        stamp = b"\0" + sha256(public(self.certificate_log)) + time + b"\0\0\4\3"
        stamps = b"\4" + _sized(_sized(_sized(stamp + _sized(signature, 2), 2), 2), 1)
        builder = builder.add_extension(_extension("1.3.6.1.4.1.11129.2.4.2", stamps), False)
        return builder.sign(self.ca, hashes.SHA256())

    def _log(self, kind, spec, time):
        body = json.dumps({"apiVersion": "0.0.1", "kind": kind, "spec": spec}).encode()
        log_id, root = sha256(public(self.rekor)), b64(sha256(b"\0" + body))
        promise = {"body": b64(body), "integratedTime": time, "logID": log_id.hex(), "logIndex": 0}
        promised = self.rekor.sign(json.dumps(promise, separators=(",", ":")).encode(), ECDSA)
        note = f"test\n1\n{root}\n"
        signature = b64(log_id[:4] + self.rekor.sign(note.encode(), ECDSA))
        return {
            "logIndex": "0",
            "logId": {"keyId": b64(log_id)},
            "kindVersion": {"kind": kind, "version": "0.0.1"},
            "integratedTime": str(time),
            "inclusionPromise": {"signedEntryTimestamp": b64(promised)},
            "inclusionProof": {
                "logIndex": "0",
                "rootHash": root,
                "treeSize": "1",
                "hashes": [],
                "checkpoint": {"envelope": f"{note}\n\u2014 test {signature}\n"},
            },
            "canonicalizedBody": b64(body),
        }


def _hash(data):
    return {"algorithm": "sha256", "value": sha256(data).hex()}


def _sized(data, width):
    return len(data).to_bytes(width, "big") + data


def _extension(oid, value):
    return x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value)
