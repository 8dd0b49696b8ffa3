from typing import Annotated

import typer

from keyturn.cli.common import Policy, Url


def proxy(
    url: Url,
    policy: Policy,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")],
    host: Annotated[str, typer.Option(help="Beyond loopback, traffic is in the clear.")] = (
        "127.0.0.1"
    ),
) -> None:
    """Offer the attested appliance as plain HTTP, for any OpenAI client."""
    from keyturn import logs
    from keyturn.client import proxy
    from keyturn.client.verification import load_policy

    logs.start("proxy")
    proxy.serve(url, load_policy(policy), host, port)
