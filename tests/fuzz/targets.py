"""Each parser with a valid input. On any other it may return or raise InvalidEvidence, no more.

A signature keeps mutations away from whatever is parsed after it, so targets also call such
parsers directly.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError

from keyturn_attestation.claims import Manifest, Signers
from keyturn_attestation.collect import tsm
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import AnyEvidence
from keyturn_attestation.simulate import cpu
from keyturn_attestation.simulate import release as signing
from keyturn_attestation.verify import (
    appraisal,
    azure,
    bundles,
    event_log,
    nvidia,
    ocsp,
    release,
    rim,
    snp,
    spdm,
    tdx,
    tpm,
)
from keyturn_attestation.verify.certificates import load, read_certificates
from tests.support import azure as paravisor
from tests.support.appliance import simulator
from tests.support.impostor import evidence
from tests.support.intel import Intel


class Target(NamedTuple):
    seed: bytes
    parse: Callable[[bytes], object]


def targets():
    machine, intel, now, data = simulator(), Intel(), datetime.now(UTC), bytes(64)
    roots = replace(machine.roots, intel=intel.root)
    whole, chip, quote = evidence(), machine.cpu_evidence(data), intel.evidence(data)
    (gpu,), wrapped = whole.gpus, paravisor.evidence(machine.cpu, data)
    images = [intel.registers, paravisor.IMAGE, {"measurement": cpu.MEASUREMENT.hex()}]
    manifest = Manifest(format="keyturn-release", version=1, release="1.0", images=images)
    signed = signing.sign(manifest, machine.release_key)
    signers = Signers(keys=[signing.public_pem(machine.release_key)])

    def varied(verifier, honest, **changes):
        """Whatever still passes must claim the same."""
        checks, claims = verifier.verify(honest.model_copy(update=changes), None, roots, now)
        if refusals := [check for check in checks if check.passed is False]:
            raise InvalidEvidence(refusals)
        assert claims == verifier.verify(honest, None, roots, now)[1]

    def snp_report(report):
        assert len(snp.parse_unverified(report, "genoa").measurement) == 96
        varied(snp, chip, report=report)

    def amd_certificate(der):
        chain = snp.complete_chain(read_certificates(der), chip.chain[1:])
        snp._verify_extensions([load(link) for link in chain], snp.parse_unverified(chip.report))
        nvidia.firmware_id(load(chain[0]))
        varied(snp, chip, chain=chain[:8])

    def gpu_report(report):
        parsed = spdm.parse_unverified(spdm.cut_to_length(report))
        assert report.startswith(parsed.signed)
        nvidia.rim_ids(parsed, gpu.chain)
        varied(nvidia, gpu, report=report)

    def reference_manifest(xml):
        rim._measurements(rim._parse(xml))
        assert rim.verify(xml, roots.nvidia_rim, now) == rim.verify(
            gpu.driver_rim, roots.nvidia_rim, now
        )

    def ocsp_answer(der):
        ocsp.verify(ocsp.pairs(gpu.chain, device=True), [der, *gpu.ocsp[1:]], now)

    def tdx_quote(padded):
        assert padded.startswith(tdx.trim(padded))
        tdx.platform_unverified(padded)
        varied(tdx, quote, quote=padded)

    def boot_log(log):
        assert log.startswith(event_log.trim(log))
        event_log.verify(log, intel.registers)

    def hcl_report(report):
        hcl = azure.parse_unverified(report)
        azure._attestation_key(replace(hcl, report_data=hcl.report[snp.REPORT_DATA]))
        varied(azure, wrapped, hcl_report=report)

    def tpm_quote(message):
        tpm.parse_unverified(message)
        varied(azure, wrapped, quote=message)

    def signed_release(both):
        text, _, bundle = both.partition(b"\0")
        release.parse_unverified(text)
        bundles.verify_signature(text, bundle, signers)
        assert text == signed.manifest

    def document(text):
        try:
            changed = AnyEvidence.model_validate_json(text).current
        except ValidationError:
            raise InvalidEvidence from None
        checks, claims = appraisal.verify(changed, roots, now)
        if not all(check.passed for check in checks):
            raise InvalidEvidence(checks)
        assert claims.statement.model_dump_json() == whole.statement

    vcek = chip.chain[0]
    table = tsm.LEAF_GUIDS["vcek"] + (48).to_bytes(4, "little") + len(vcek).to_bytes(4, "little")
    return {
        "snp_report": Target(chip.report, snp_report),
        "certificate": Target(vcek, amd_certificate),
        "crl": Target(chip.crl, lambda der: varied(snp, chip, crl=der)),
        "host_certificates": Target(
            table + bytes(24) + vcek, lambda table: tsm.host_certificate(table, "vcek")
        ),
        "gpu_report": Target(gpu.report, gpu_report),
        "rim": Target(gpu.driver_rim, reference_manifest),
        "ocsp": Target(gpu.ocsp[0], ocsp_answer),
        "tdx_quote": Target(quote.quote, tdx_quote),
        "tdx_collateral": Target(
            quote.collateral.encode(),
            lambda text: varied(tdx, quote, collateral=text.decode(errors="replace")),
        ),
        "event_log": Target(intel.event_log, boot_log),
        "hcl_report": Target(wrapped.hcl_report, hcl_report),
        "tpm_quote": Target(wrapped.quote, tpm_quote),
        "trustee_file": Target(trustee_file(wrapped), azure.from_trustee),
        "release": Target(signed.manifest + b"\0" + signed.bundle, signed_release),
        "evidence": Target(whole.model_dump_json().encode(), document),
    }


def trustee_file(wrapped):
    encoded = wrapped.model_dump(mode="json")
    quote = {
        "message": wrapped.quote.hex(),
        "signature": wrapped.signature.hex(),
        "pcrs": [pcr.hex() for pcr in wrapped.pcrs],
    }
    fields = {"hcl_report": encoded["hcl_report"], "vcek": encoded["chain"][0], "tpm_quote": quote}
    return json.dumps(fields).encode()
