"""A stand-in for Azure's paravisor, over a key in memory or over swtpm."""

import base64
import hashlib
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import threading
import tty
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from keyturn_attestation.evidence import AzureEvidence, quote_nonce
from keyturn_attestation.simulate import cpu
from keyturn_attestation.verify import snp
from keyturn_policies.azure import CURRENT_ID_KEY

PCRS = {n: hashlib.sha256(b"pcr %d" % n).digest() for n in range(24)}
IMAGE = {f"pcr{n}": PCRS[n].hex() for n in (2, 4, 9, 11, 12, 13)}
ID_KEY = bytes.fromhex(CURRENT_ID_KEY)

# Stated again, so that a wrong constant in the collector fails its tests.
REPORT_INDEX, ATTESTATION_KEY, INDEX_SIZE = 0x01400001, 0x81000003, 2000  # swtpm stops at 2048
OWNER, ENDORSEMENT, PLATFORM = 0x40000001, 0x4000000B, 0x4000000C
RSA, SHA256, NULL, RSASSA = 0x01, 0x0B, 0x10, 0x14


def sized(data):
    return struct.pack(">H", len(data)) + data


@cache
def tpm_key(*other):
    """The paravisor's key, or with a name, another."""
    return rsa.generate_private_key(65537, 2048)


def jwk(modulus, kid="HCLAkPub", e="AQAB"):
    n = base64.urlsafe_b64encode(modulus.to_bytes(-(-modulus.bit_length() // 8))).rstrip(b"=")
    return {"kid": kid, "key_ops": ["sign"], "kty": "RSA", "e": e, "n": n.decode()}


def runtime_claims(*keys, user_data=bytes(64)):
    configuration = {"console-enabled": True, "secure-boot": True, "tpm-enabled": True}
    claims = {"keys": keys, "vm-configuration": configuration, "user-data": user_data.hex()}
    return json.dumps(claims).encode()


def hcl_report(chip, claims, *, id_key=ID_KEY, vmpl=0, hash_type=1, data_version=1, edit=None):
    """`edit` may change the SNP report before the chip signs it."""
    digest = hashlib.new({1: "sha256", 2: "sha384", 3: "sha512"}[hash_type], claims).digest()
    report = cpu.unsigned_report(chip, digest.ljust(64, b"\0"))
    report[snp.ID_KEY], report[snp.VMPL] = id_key, struct.pack("<I", vmpl)
    report[snp.GUEST_SVN] = struct.pack("<I", 10)
    if edit:
        edit(report)
    tail = (b"\x0f\0\0\0" if data_version == 2 else b"") + claims
    data = struct.pack("<5I", 20 + len(tail), data_version, 2, hash_type, len(claims)) + tail
    header = struct.pack("<4s3I16x", b"HCLA", 2, 32 + len(report) + len(data), 2)
    return header + cpu.sign_report(chip, report) + data


def quote(nonce, pcrs=PCRS, *, start=b"\xffTCG\x80\x18", banks=(SHA256,)):
    bits = sum(1 << n for n in pcrs).to_bytes(3, "little")
    selection = b"".join(struct.pack(">HB", bank, 3) + bits for bank in banks)
    digest = hashlib.sha256(b"".join(pcrs[n] for n in sorted(pcrs))).digest()
    head = start + sized(bytes(34)) + sized(nonce) + bytes(25)
    return head + struct.pack(">I", len(banks)) + selection + sized(digest)


def signed(message, key=None):
    signature = (key or tpm_key()).sign(message, padding.PKCS1v15(), hashes.SHA256())
    return {"quote": message, "signature": signature}


def evidence(chip, report_data, *, pcrs=PCRS, claims=None, **paravisor):
    """Without swtpm. `pcrs` maps numbers to values; other options go to `hcl_report`."""
    claims = claims or runtime_claims(jwk(tpm_key().public_key().public_numbers().n))
    return AzureEvidence(
        hcl_report=hcl_report(chip, claims, **paravisor),
        chain=chip.chain,
        crl=cpu.crl(chip, datetime.now(UTC)),
        pcrs=[pcrs[n] for n in sorted(pcrs)],
        **signed(quote(quote_nonce(report_data), pcrs)),
    )


class Swtpm:
    """`device` is a terminal that acts as /dev/tpmrm0.

    `intercept(code, command)` sees each command sent to it, and may answer in swtpm's place.
    """

    def __init__(self, connection, device):
        self.connection, self.device = connection, device
        self.intercept = lambda code, command: None
        self.modulus = None

    def provision(self, chip):
        """A key and a report index with the attributes that OpenHCL gives them."""
        template = struct.pack(
            ">HHIHHHHHIH", RSA, SHA256, 0x50472, 0, NULL, RSASSA, SHA256, 2048, 0, 0
        )
        created = self.call(0x131, [ENDORSEMENT], sized(bytes(4)) + sized(template) + bytes(6))
        handle, public_size = struct.unpack_from(">I4xH", created)
        self.modulus = int.from_bytes(created[10:][:public_size][-256:])
        self.call(0x120, [OWNER, handle], struct.pack(">I", ATTESTATION_KEY))  # EvictControl
        self.call(0x165, [handle], password=False)  # FlushContext
        index = struct.pack(">IHIHH", REPORT_INDEX, SHA256, 0x42060004, 0, INDEX_SIZE)
        self.call(0x12A, [PLATFORM], sized(b"") + sized(index))  # NV_DefineSpace
        self.store(hcl_report(chip, runtime_claims(jwk(self.modulus))))
        return self

    def store(self, report):
        padded = report.ljust(INDEX_SIZE, b"\0")
        for offset in range(0, INDEX_SIZE, 1024):
            chunk = sized(padded[offset : offset + 1024]) + struct.pack(">H", offset)
            self.call(0x137, [REPORT_INDEX, REPORT_INDEX], chunk)  # NV_Write

    def extend(self, pcr, digest):
        self.call(0x182, [pcr], struct.pack(">IH", 1, SHA256) + digest)

    def call(self, code, handles, parameters=b"", password=True):
        session = struct.pack(">II5x", 9, 0x40000009) if password else b""
        body = struct.pack(f">{len(handles)}I", *handles) + session + parameters
        answer = self.exchange(struct.pack(">HII", 0x8001 + password, 10 + len(body), code) + body)
        assert answer[6:10] == bytes(4), f"command {code:#x} failed with {answer[6:10].hex()}"
        return answer[10:]

    def exchange(self, command):
        self.connection.sendall(command)
        return self.connection.recv(4096)

    def relay(self, terminal, stop):
        while stop not in select.select([terminal, stop], [], [])[0]:
            command = os.read(terminal, 4096)
            answer = self.intercept(int.from_bytes(command[6:10]), command)
            os.write(terminal, answer or self.exchange(command))


@contextmanager
def swtpm(folder):
    """A blank TPM that keeps its state in `folder`. Call `provision` to make it Azure's."""
    if not shutil.which("swtpm"):
        pytest.skip("swtpm is not installed")
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        ours.settimeout(30)
        command = ["swtpm", "chardev", "--tpm2", "--fd", str(theirs.fileno())]
        command += ["--tpmstate", f"dir={folder}", "--flags", "not-need-init,startup-clear"]
        process = stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        stack.callback(process.kill)
        terminal, device, stop, stopper = ends = (*os.openpty(), *os.pipe())
        for end in ends:
            stack.callback(os.close, end)
        tty.setraw(device)
        tpm = Swtpm(ours, Path(os.ttyname(device)))
        relay = threading.Thread(target=tpm.relay, args=(terminal, stop), daemon=True)
        relay.start()
        stack.callback(relay.join)
        stack.callback(os.write, stopper, b"stop")
        yield tpm


def failures(checks):
    return {check.name: check.detail for check in checks if check.passed is False}


def damaged(data, step):
    """With a byte added, and with a bit changed or the rest cut off, at a sample of places."""
    yield data + b"\1"
    for at in {*range(0, len(data), step), len(data) - 1}:
        yield data[:at]
        yield data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
