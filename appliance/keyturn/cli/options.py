"""Options for which the environment can stand in."""

from pathlib import Path
from typing import Annotated

import typer

PolicyOrEnvironment = Annotated[
    Path | None,
    typer.Option(
        "--policy",
        metavar="FILE",
        help="The release policy, a TOML file. Default: KEYTURN_POLICY_FILE, or KEYTURN_POLICY.",
    ),
]
CredentialFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--credential-file",
        "--credential",
        metavar="FILE",
        help="A file of credentials from `tenant export`; may be repeated. "
        "Default: KEYTURN_CREDENTIAL_FILE and KEYTURN_CREDENTIAL.",
    ),
]
