"""`keyturn evidence`: single vendor files, under the default rules or a policy's hardware table."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import wraps
from pathlib import Path

from pydantic import ConfigDict

from keyturn.client.manifests import NAME_A_SIGNER
from keyturn.client.verdict import Verdict
from keyturn.errors import InputError
from keyturn.files import expand, read_bytes, read_text, read_toml
from keyturn_attestation.claims import Check, Document, Signers
from keyturn_attestation.errors import InvalidEvidence
from keyturn_attestation.evidence import (
    MAX_CHAIN_LENGTH,
    MAX_OCSP_ANSWERS,
    GpuEvidence,
    SnpEvidence,
    TdxEvidence,
)
from keyturn_attestation.roots import amd_authorities, vendor_roots
from keyturn_attestation.verify import azure, bundles, nvidia, snp, tdx
from keyturn_attestation.verify.certificates import read_certificates
from keyturn_policies.azure import KNOWN_ID_KEYS
from keyturn_policies.hardware import AzureRules, HardwareRules, SnpRules, TdxRules
from keyturn_policies.release import ReleasePolicy

# Looser than a tenant's defaults: an auditor's files may be old, and from anybody's machine.
DEFAULT_SNP = SnpRules(signers=["vcek", "vlek"], alias_check=False)
DEFAULT_AZURE = AzureRules(id_keys=KNOWN_ID_KEYS, alias_check=False)


class _Tables(HardwareRules):
    model_config = ConfigDict(extra="allow")  # the rest of a whole policy


def _refusing[**Arguments](check: Callable[Arguments, Verdict]) -> Callable[Arguments, Verdict]:
    """A file that cannot be made into evidence is refused, as evidence that fails is."""

    @wraps(check)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Verdict:
        try:
            return check(*args, **kwargs)
        except InvalidEvidence as error:
            return Verdict.failed("evidence", str(error))

    return wrapper


@_refusing
def check_snp(
    report: Path,
    certificate: Path,
    crl: Path | None,
    report_data: str | None,
    vmpl: int | None,
    policy: Path | None,
    at: datetime,
) -> Verdict:
    rules, expected = _rules(policy, "snp", DEFAULT_SNP), _hex("--report-data", report_data, 64)
    if vmpl is not None:
        rules = rules.model_copy(update={"vmpl": vmpl})
    # AMD's intermediates ship with its roots, so only the leaf is taken from the file.
    chain = snp.complete_chain(_chain(certificate)[:1], amd_authorities())
    evidence = SnpEvidence(report=read_bytes(report), chain=chain, crl=_optional(crl))
    return _verdict(*snp.verify(evidence, expected, vendor_roots(), at), rules.check)


@_refusing
def check_tdx(
    quote: Path,
    collateral: Path,
    event_log: Path | None,
    report_data: str | None,
    policy: Path | None,
    at: datetime,
) -> Verdict:
    rules, expected = _rules(policy, "tdx", TdxRules()), _hex("--report-data", report_data, 64)
    evidence = TdxEvidence(
        quote=read_bytes(quote), collateral=read_text(collateral), event_log=_optional(event_log)
    )
    return _verdict(*tdx.verify(evidence, expected, vendor_roots(), at), rules.check)


@_refusing
def check_azure(
    file: Path, nonce: str | None, crl: Path | None, policy: Path | None, at: datetime
) -> Verdict:
    rules, expected = _rules(policy, "azure", DEFAULT_AZURE), _hex("--nonce", nonce)
    evidence = azure.from_trustee(read_text(file).encode())
    evidence = evidence.model_copy(update={"crl": _optional(crl)})
    return _verdict(*azure.verify(evidence, expected, vendor_roots(), at), rules.check)


@_refusing
def check_nvidia(
    report: Path,
    chain: Path,
    nonce: str,
    driver_rim: Path | None,
    vbios_rim: Path | None,
    answers: Sequence[Path],
    policy: Path | None,
    at: datetime,
) -> Verdict:
    rules, expected = _rules(policy, "gpu", HardwareRules().gpu), _hex("--nonce", nonce, 32)
    if len(answers) > MAX_OCSP_ANSWERS:
        raise InputError(f"--ocsp takes {MAX_OCSP_ANSWERS} files at most")
    evidence = GpuEvidence(
        report=read_bytes(report),
        chain=_chain(chain),
        driver_rim=_optional(driver_rim),
        vbios_rim=_optional(vbios_rim),
        ocsp=[read_bytes(answer) for answer in answers],
    )
    return _verdict(*nvidia.verify(evidence, expected, vendor_roots(), at), rules.check)


def check_sigstore(artifact: Path, bundle: Path, signers: Signers | None) -> Verdict:
    if signers is None:
        raise InputError(NAME_A_SIGNER)
    try:
        signer = bundles.verify_signature(read_bytes(artifact), read_bytes(bundle), signers)
    except InvalidEvidence as error:
        return Verdict.failed("signature", str(error))
    return Verdict([Check("signature", True, signer)], signers)


def _verdict[Claimed: Document](
    checks: list[Check], claims: Claimed | None, rules: Callable[[Claimed], list[Check]]
) -> Verdict:
    return Verdict(checks + (rules(claims) if claims else []), claims)


def _rules[Rules](policy: Path | None, table: str, default: Rules) -> Rules:
    if policy is None:
        return default
    tables = read_toml(expand(policy), _Tables)
    if unknown := tables.model_fields_set - ReleasePolicy.model_fields.keys():
        raise InputError(f"{policy}: {min(unknown)[:80]}: unknown key")
    rules: Rules | None = getattr(tables, table)
    if rules is None:
        raise InputError(f"{policy} has no table [{table}]")
    return rules


def _chain(path: Path) -> list[bytes]:
    if len(chain := read_certificates(read_bytes(path))) > MAX_CHAIN_LENGTH:
        raise InvalidEvidence(f"expected up to {MAX_CHAIN_LENGTH} certificates, found {len(chain)}")
    return chain


def _optional(path: Path | None) -> bytes | None:
    return None if path is None else read_bytes(path)


def _hex(option: str, text: str | None, size: int | None = None) -> bytes | None:
    if text is None:
        return None
    try:
        value = bytes.fromhex(text.strip().lower().removeprefix("0x"))
    except ValueError:
        raise InputError(f"{option} takes pairs of hex digits") from None
    if size not in (None, len(value)):
        raise InputError(f"{option} takes {size} bytes, as hex, not {len(value)}")
    return value
