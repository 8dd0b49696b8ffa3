from typing import Annotated

import typer

from keyturn.cli.common import KeepEvidence, Url
from keyturn.cli.options import CredentialFiles, PolicyOrEnvironment


def proxy(
    url: Url,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")],
    policy: PolicyOrEnvironment = None,
    credential_files: CredentialFiles = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, traffic is in the clear.")] = (
        "127.0.0.1"
    ),
    keep_evidence: KeepEvidence = None,
) -> None:
    """Offer the attested appliance as plain HTTP, for any OpenAI client.

    With credentials, it releases their tenants' keys when a request needs that.
    """
    from keyturn import logs
    from keyturn.client import proxy
    from keyturn.client.credential_store import find_credentials
    from keyturn.client.keeper import Keeper

    logs.start("proxy")
    credentials = find_credentials(files=credential_files or ())
    keeper = Keeper(keep_evidence) if keep_evidence else None
    proxy.serve(url, policy, credentials, keeper, host, port)
