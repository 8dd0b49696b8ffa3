from typing import Annotated

import typer

from keyturn.cli.common import KeepEvidence, Policy, Url


def proxy(
    url: Url,
    policy: Policy,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")],
    host: Annotated[str, typer.Option(help="Beyond loopback, traffic is in the clear.")] = (
        "127.0.0.1"
    ),
    keep_evidence: KeepEvidence = None,
) -> None:
    """Offer the attested appliance as plain HTTP, for any OpenAI client."""
    from keyturn import logs
    from keyturn.client import proxy
    from keyturn.client.keeper import Keeper

    logs.start("proxy")
    proxy.serve(url, policy, Keeper(keep_evidence) if keep_evidence else None, host, port)
