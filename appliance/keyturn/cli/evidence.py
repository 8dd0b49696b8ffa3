"""One vendor's file at a time, against the vendor's roots."""

from pathlib import Path
from typing import Annotated

import typer

from keyturn.cli.common import At, Json, group, moment
from keyturn.cli.policy import Identity, Issuer, Key, Repository
from keyturn.cli.verify import conclude

app = group("Check one vendor's file, without freshness or a particular image.")

Crl = Annotated[Path | None, typer.Option(metavar="FILE", help="AMD's CRL for this product.")]
ReportData = Annotated[str | None, typer.Option(metavar="HEX", help="The report data to expect.")]
Rules = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="Apply this policy's table for the hardware."),
]


@app.command()
def snp(
    report: Annotated[Path, typer.Argument(metavar="REPORT")],
    cert: Annotated[Path, typer.Option(metavar="FILE", help="The VCEK or VLEK, as DER or PEM.")],
    crl: Crl = None,
    report_data: ReportData = None,
    vmpl: Annotated[
        int | None, typer.Option(min=0, max=3, help="The privilege level to expect. Default: 0.")
    ] = None,
    policy: Rules = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Check an AMD SEV-SNP report."""
    from keyturn.client import auditor

    conclude(auditor.check_snp(report, cert, crl, report_data, vmpl, policy, moment(at)), as_json)


@app.command()
def tdx(
    quote: Annotated[Path, typer.Argument(metavar="QUOTE")],
    collateral: Annotated[Path, typer.Option(metavar="FILE", help="As dcap-qvl's JSON.")],
    event_log: Annotated[Path | None, typer.Option(metavar="FILE", help="The CCEL.")] = None,
    report_data: ReportData = None,
    policy: Rules = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Check an Intel TDX quote."""
    from keyturn.client import auditor

    verdict = auditor.check_tdx(quote, collateral, event_log, report_data, policy, moment(at))
    conclude(verdict, as_json)


@app.command()
def nvidia(
    report: Annotated[Path, typer.Argument(metavar="REPORT")],
    chain: Annotated[Path, typer.Option(metavar="FILE", help="The GPU's certificates, as PEM.")],
    nonce: Annotated[str, typer.Option(metavar="HEX", help="The nonce to expect.")],
    driver_rim: Annotated[Path | None, typer.Option(metavar="FILE")] = None,
    vbios_rim: Annotated[Path | None, typer.Option(metavar="FILE")] = None,
    ocsp: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An OCSP answer, as DER. Repeat it.")
    ] = None,
    policy: Rules = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Check an NVIDIA GPU report. Without both reference manifests it is refused."""
    from keyturn.client import auditor

    verdict = auditor.check_nvidia(
        report, chain, nonce, driver_rim, vbios_rim, ocsp or [], policy, moment(at)
    )
    conclude(verdict, as_json)


@app.command()
def azure(
    evidence: Annotated[Path, typer.Argument(metavar="FILE", help="As Trustee's JSON.")],
    nonce: Annotated[str | None, typer.Option(metavar="HEX", help="The nonce to expect.")] = None,
    nonce_text: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The same, as text.")
    ] = None,
    crl: Crl = None,
    policy: Rules = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Check an Azure vTPM quote, and the SEV-SNP report that vouches for its key."""
    from keyturn.client import auditor

    if nonce is not None and nonce_text is not None:
        raise typer.BadParameter("give --nonce or --nonce-text, not both")
    expected = nonce if nonce_text is None else nonce_text.encode(errors="surrogateescape").hex()
    conclude(auditor.check_azure(evidence, expected, crl, policy, moment(at)), as_json)


@app.command()
def sigstore(
    artifact: Annotated[Path, typer.Argument(metavar="FILE")],
    bundle: Annotated[Path, typer.Option(metavar="FILE", help="Its Sigstore bundle.")],
    identity: Identity = None,
    issuer: Issuer = None,
    repository: Repository = None,
    key: Key = None,
    at: Annotated[str | None, typer.Option(hidden=True)] = None,  # a bundle proves its own time
    as_json: Json = False,
) -> None:
    """Check who signed a file, such as a release manifest."""
    from keyturn.client import auditor
    from keyturn.client.manifests import named_signers

    signers = named_signers(identity, issuer, repository, key)
    conclude(auditor.check_sigstore(artifact, bundle, signers), as_json)
