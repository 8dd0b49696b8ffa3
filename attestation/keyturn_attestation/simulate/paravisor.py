"""A simulated Azure VM around a TPM, so that evidence shows what the machine really booted."""

import base64
import hashlib
import json
import struct

from keyturn_attestation.claims import GpuMode
from keyturn_attestation.collect.vtpm import Vtpm
from keyturn_attestation.evidence import AzureEvidence, GpuEvidence, quote_nonce
from keyturn_attestation.simulate import cpu
from keyturn_attestation.simulate.simulator import Simulator
from keyturn_attestation.verify import azure, snp

GUEST_SVN = 10
SHA256 = 1


class Paravisor:
    def __init__(self, simulator: Simulator, tpm: Vtpm, id_key: bytes) -> None:
        self._simulator, self._tpm = simulator, tpm
        modulus = base64.urlsafe_b64encode(tpm.create_key()).decode()
        claims = json.dumps({"keys": [{"kid": azure.KEY_NAME, "e": "AQAB", "n": modulus}]}).encode()
        report = cpu.unsigned_report(simulator.cpu, hashlib.sha256(claims).digest() + bytes(32))
        report[snp.ID_KEY], report[snp.GUEST_SVN] = id_key, struct.pack("<I", GUEST_SVN)
        data = struct.pack("<5I", 20 + len(claims), 1, azure.SNP_REPORT, SHA256, len(claims))
        size = azure.DATA_START + len(data) + len(claims)
        header = struct.pack("<4s3I16x", azure.MAGIC, 2, size, azure.AK_CERTIFICATE_REQUEST)
        self._hcl_report = header + cpu.sign_report(simulator.cpu, report) + data + claims

    def gpu_mode(self) -> GpuMode:
        return self._simulator.gpu_mode()

    def gpu_evidence(self, nonce: bytes) -> list[GpuEvidence]:
        return self._simulator.gpu_evidence(nonce)

    def cpu_evidence(self, report_data: bytes) -> AzureEvidence:
        chip, quote = (
            self._simulator.cpu_evidence(report_data),
            self._tpm.quote(quote_nonce(report_data)),
        )
        return AzureEvidence(
            hcl_report=self._hcl_report, chain=chip.chain, crl=chip.crl, **quote._asdict()
        )
