"""NVIDIA's Python verifier on the recorded H100, once for each line of input.

It needs older libraries than keyturn, so `attest.py` runs it in an environment of its own.
"""

import logging
import sys
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from OpenSSL import crypto
from verifier.attestation import AttestationReport
from verifier.cc_admin_utils import CcAdminUtils
from verifier.config import BaseSettings, HopperSettings
from verifier.rim import RIM
from verifier.verifier import Verifier

FOLDER = Path(sys.argv[1])
DRIVER, VBIOS = "550.90.07", "96.00.9f.00.01"


def in_the_past(context, verify_now=crypto.X509StoreContext.verify_certificate):
    context._store.set_time(datetime(2025, 8, 21, tzinfo=UTC))
    verify_now(context)


def verify(report, pem, nonce):
    settings = HopperSettings()
    parsed = AttestationReport(report, settings)
    chain = [crypto.X509.from_cryptography(one) for one in x509.load_pem_x509_certificates(pem)]
    firmware = parsed.get_response_message().get_opaque_data().get_data("OPAQUE_FIELD_ID_FWID")
    assert CcAdminUtils.verify_gpu_certificate_chain(chain, settings, firmware.hex())[0]
    assert CcAdminUtils.verify_attestation_report(parsed, chain[0], nonce, DRIVER, VBIOS, settings)
    rims = [RIM(kind, settings, str(FOLDER / f"{kind}-rim.xml")) for kind in ("driver", "vbios")]
    assert rims[0].verify(DRIVER, settings)[0] and rims[1].verify(VBIOS, settings)[0]
    assert Verifier(parsed, *rims, settings=settings).verify(settings)


logging.disable()
crypto.X509StoreContext.verify_certificate = in_the_past
# It takes OCSP answers from the network alone, so the comparison leaves them out.
CcAdminUtils.ocsp_certificate_chain_validation = lambda *_: (True, "", "good", None)
BaseSettings.set_nonce(nonce := bytes.fromhex((FOLDER / "nonce.hex").read_text()))
files = [(FOLDER / name).read_bytes() for name in ("report.bin", "chain.pem")]
for _ in sys.stdin:
    verify(*files, nonce)
    print("accepted", flush=True)
