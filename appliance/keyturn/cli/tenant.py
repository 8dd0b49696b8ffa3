import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keyturn.cli.common import Json, Policy, Ttl, Url, group, progress, seconds, show
from keyturn.errors import InputError, KeyturnError

if TYPE_CHECKING:
    from keyturn.client.tenant import Tenant
    from keyturn.protocol.visit import Receipt

app = group("Hold a tenant's key, release it, and issue tokens.")


def _names(incomplete: str) -> list[str]:
    from keyturn.files import home

    names = sorted(path.stem for path in (home() / "tenants").glob("*.key"))
    return [name for name in names if name.startswith(incomplete)]


Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The key file's name.", autocompletion=_names)
]
User = Annotated[str | None, typer.Option(help="One user of this tenant.")]
OtherUrl = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Instead of the remembered URL.")
]
OtherPolicy = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Instead of the remembered policy.")
]


@app.command()
def onboard(
    name: Name,
    url: Url,
    invite: Annotated[str, typer.Option(metavar="CODE", help="From the operator.")],
    policy: Policy,
    sharing: Annotated[
        Literal["private", "catalogue", "pool"], typer.Option(help="Which caches to read.")
    ] = "private",
    as_json: Json = False,
) -> None:
    """Make a key file, verify, register and release. Safe to run again."""
    tenant = _tenant(name, url, policy)
    with progress("Verifying, registering and releasing"):
        receipt = tenant.onboard(invite, sharing)
    text = f"Onboarded {name}, and released its key.\nBack up {tenant.store.path}"
    show(_standing(tenant, receipt), as_json, text)


@app.command()
def token(name: Name, user: User = None, ttl: Ttl = "30d", as_json: Json = False) -> None:
    """Print an API token. Works offline. Each user has a cache of its own."""
    from keyturn.client import tokens
    from keyturn.client.keyfile import KeyStore

    key_file = KeyStore(name).read()
    issued = tokens.issue(key_file, user, seconds(ttl))
    signed = issued.sign(key_file.identity)
    show({"token": signed, "id": issued.jti, "user": user, "expires": issued.exp}, as_json, signed)


@app.command()
def release(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Verify the appliance, and release the key to it again."""
    tenant = _tenant(name, url, policy)
    with progress("Verifying and releasing"):
        receipt = tenant.release()
    show(_standing(tenant, receipt), as_json, f"Released {name}'s key.")


@app.command()
def revoke(
    name: Name,
    token: Annotated[str | None, typer.Argument(metavar="[TOKEN_OR_ID]")] = None,
    user: User = None,
    everything: Annotated[bool, typer.Option("--all", help="Every token issued so far.")] = False,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    as_json: Json = False,
) -> None:
    """Revoke one token, a user's tokens or all, at once."""
    from keyturn.client import tokens

    if (token is not None) + (user is not None) + everything != 1:
        raise InputError("name exactly one of a token or its id, --user USER and --all")
    tenant = _tenant(name, url, policy)
    if token is not None:
        tokens.revoke_token(tenant.store, token)
    elif user is not None:
        tokens.revoke_user(tenant.store, user)
    else:
        tokens.revoke_all(tenant.store)
    try:
        with progress("Telling the appliance"):
            receipt = tenant.visit()
    except KeyturnError as error:
        raise KeyturnError(
            "the revocation is saved in the key file, and takes effect with this file's next "
            f"release or status. The appliance does not have it yet: {error}"
        ) from None
    show(_standing(tenant, receipt), as_json, "Revoked.")


@app.command()
def status(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Verify the appliance, and show how this tenant stands with it."""
    tenant = _tenant(name, url, policy)
    with progress("Verifying"):
        standing = _standing(tenant, tenant.visit())
    words = standing | {"released": "yes" if standing["released"] else "no"}
    show(standing, as_json, "\n".join(f"{key:<12} {value}" for key, value in words.items()))


@app.command()
def agent(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", autocompletion=_names)],
    url: OtherUrl = None,
    policy: OtherPolicy = None,
) -> None:
    """Stay running, and release again after each restart of the appliance."""
    from keyturn import logs
    from keyturn.client import agent

    logs.start("agent")
    agent.run([_tenant(name, url, policy) for name in dict.fromkeys(names)])


def _tenant(name: str, url: str | None, policy: Path | None) -> "Tenant":
    from keyturn.client.http import appliance_url
    from keyturn.client.tenant import Tenant

    return Tenant(
        name,
        None if url is None else appliance_url(url),
        None if policy is None else policy.expanduser().absolute(),
    )


def _standing(tenant: "Tenant", receipt: "Receipt") -> dict[str, object]:
    key_file = tenant.store.read()
    record = key_file.current_record
    return {
        "name": receipt.name,
        "id": key_file.tenant_id,
        "url": tenant.url or key_file.url,
        "plan": receipt.plan,
        "released": receipt.released,
        "signed_time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(receipt.signed_time)),
        "sharing": record.sharing,
        "record": record.number,
        "revocations": len(record.revocations),
    }
