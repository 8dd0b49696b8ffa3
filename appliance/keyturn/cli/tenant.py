import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keyturn.cli.common import Json, KeepEvidence, Policy, Ttl, Url, group, progress, seconds, show
from keyturn.cli.options import CredentialFiles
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
Level = Literal["private", "catalogue", "pool"]  # the policy's own is slow to import
Q = Annotated[
    float | None,
    typer.Option(
        "--q", metavar="Q", help="For pool: the highest chance of being a sponsor. At first 0.02."
    ),
]


@app.command()
def onboard(
    name: Name,
    url: Url,
    invite: Annotated[str, typer.Option(metavar="CODE", help="From the operator.")],
    policy: Policy,
    sharing: Annotated[
        Level | None, typer.Option(help="Which caches to read. A new tenant is private.")
    ] = None,
    q: Q = None,
    as_json: Json = False,
) -> None:
    """Make a key file, verify, register and release. Safe to run again."""
    from keyturn.client.levels import typed_choice

    tenant, choice = tenant_named(name, url, policy), typed_choice(sharing, q)
    with progress("Verifying, registering and releasing"):
        receipt = tenant.onboard(invite, choice)
    text = (
        f"Onboarded {name}, and released its key.\n{tenant.terms.explanation(name)}\n"
        f"Back up {tenant.store.path}"
    )
    show(_standing(tenant, receipt), as_json, text)


@app.command()
def sharing(
    name: Name,
    level: Annotated[Level | None, typer.Argument(help="Left out, nothing changes.")] = None,
    q: Q = None,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    as_json: Json = False,
) -> None:
    """Show or change which caches this tenant shares."""
    from keyturn.client.levels import typed_choice

    tenant, choice = tenant_named(name, url, policy), typed_choice(level, q)
    if choice:
        with progress("Choosing"):
            tenant.choose(choice)
    with sending("level") if choice else progress("Verifying"):
        receipt = tenant.visit()
    if level not in (None, held := tenant.terms.record.sharing):
        raise KeyturnError(f"another copy of the key file has just chosen {held}, which stands")
    show(_standing(tenant, receipt), as_json, tenant.terms.explanation(name))


@app.command()
def catalogue(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Show the operator's published system prompts. --json gives their exact text."""
    tenant = tenant_named(name, url, policy)
    with progress("Verifying"):
        published = tenant.catalogue()
    lines = [tenant.terms.about_catalogue(name)]
    for title, prompt in published.prompts.items():
        # Set off, so that no prompt can pass for keyturn's own words.
        lines += ["", title, *(f"  | {line}" for line in prompt.split("\n"))]
    result = {"digest": published.digest, "catalogue": tenant.terms.catalogue}
    show(result | {"prompts": published.prompts}, as_json, "\n".join(lines))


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
    """Verify the appliance, and release the key to it again. Also ends an erasure."""
    tenant = tenant_named(name, url, policy)
    with progress("Verifying and releasing"):
        receipt = tenant.start()
    show(_standing(tenant, receipt), as_json, f"Released {name}'s key.")


@app.command()
def revoke(
    name: Name,
    token: Annotated[str | None, typer.Argument(metavar="[TOKEN_OR_ID]")] = None,
    user: User = None,
    everything: Annotated[bool, typer.Option("--all", help="Every token issued so far.")] = False,
    credentials: Annotated[
        bool, typer.Option("--credentials", help="Every credential exported so far, and no token.")
    ] = False,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    as_json: Json = False,
) -> None:
    """Revoke at once. Takes one token, a user's tokens, all tokens or all credentials."""
    from keyturn.client import tokens

    if (token is not None) + (user is not None) + everything + credentials != 1:
        raise InputError(
            "name exactly one of a token or its id, --user USER, --all and --credentials"
        )
    tenant = tenant_named(name, url, policy)
    if token is not None:
        tokens.revoke_token(tenant.store, token)
    elif user is not None:
        tokens.revoke_user(tenant.store, user)
    elif everything:
        tokens.revoke_all(tenant.store)
    else:
        tenant.revoke_credentials()
    with sending("revocation"):
        receipt = tenant.visit()
    advice = f" `keyturn tenant export {name} --release-only` prints a new one." * credentials
    show(_standing(tenant, receipt), as_json, f"Revoked.{advice}")


@app.command()
def export(
    name: Name,
    release_only: Annotated[
        bool, typer.Option("--release-only", help="Required: it signs no tokens or records.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print a release-only credential. Works offline. Agents, proxies and clients take it."""
    from keyturn.client.credential import Credential
    from keyturn.client.keyfile import KeyStore

    if not release_only:
        raise InputError("add --release-only; to move all of a tenant, copy its key file")
    line = Credential.of(name, KeyStore(name).read()).line()
    show({"credential": line}, as_json, line)


@app.command()
def rotate(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Replace the cache key. The cache starts empty; tokens stay valid."""
    from keyturn.client.keyfile import KeyFile
    from keyturn.client.visitor import released

    tenant = tenant_named(name, url, policy)
    tenant.store.update(KeyFile.rotated)
    with sending("rotation"):
        receipt = tenant.release()
    text = f"Rotated {name}'s cache key. Its cache starts empty."
    show(_standing(tenant, released(receipt)), as_json, text)


@app.command()
def erase(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Drop the key and all cached data. Requests fail until the next release."""
    from keyturn.client.keyfile import KeyFile

    tenant = tenant_named(name, url, policy)
    tenant.store.update(KeyFile.erased)
    with sending("erasure"):
        receipt = tenant.visit()
    text = f"Erased {name}'s key and cache. `keyturn tenant release {name}` starts afresh."
    show(_standing(tenant, receipt), as_json, text)


@app.command()
def status(
    name: Name, url: OtherUrl = None, policy: OtherPolicy = None, as_json: Json = False
) -> None:
    """Verify the appliance, and show how this tenant stands with it."""
    tenant = tenant_named(name, url, policy)
    with progress("Verifying"):
        standing = _standing(tenant, tenant.visit())
    flags = "suspended", "released", "erased"
    words = standing | {key: "yes" if standing[key] else "no" for key in flags}
    lines = [f"{key:<12} {value}" for key, value in words.items()]
    if tenant.terms.catalogue == "changed":
        lines.append(tenant.terms.about_catalogue(name))
    show(standing, as_json, "\n".join(lines))


@app.command()
def agent(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", autocompletion=_names)
    ] = None,
    credential_files: CredentialFiles = None,
    url: OtherUrl = None,
    policy: OtherPolicy = None,
    keep_evidence: KeepEvidence = None,
) -> None:
    """Stay running, and release again after each restart. Takes key files or credentials."""
    from keyturn import logs
    from keyturn.client import agent

    logs.start("agent")
    agent.run(
        agent.charges(names or (), credential_files or (), *_place(url, policy)), keep_evidence
    )


def tenant_named(name: str, url: str | None, policy: Path | None) -> Tenant:
    from keyturn.client.tenant import Tenant

    return Tenant(name, *_place(url, policy))


def _place(url: str | None, policy: Path | None) -> tuple[str | None, Path | None]:
    from keyturn.client.http import appliance_url
    from keyturn.files import expand

    return (
        None if url is None else appliance_url(url),
        None if policy is None else expand(policy).absolute(),
    )


@contextmanager
def sending(change: str) -> Iterator[None]:
    """Around the visit that brings the appliance a change which the key file has already."""
    try:
        with progress("Telling the appliance"):
            yield
    except KeyturnError as error:
        raise KeyturnError(
            f"the {change} is saved in the key file, and takes effect with this file's next "
            f"status, or its agent's next poll. The appliance does not have it yet: {error}"
        ) from None


def _standing(tenant: Tenant, receipt: Receipt) -> dict[str, object]:
    key_file = tenant.store.read()
    record = key_file.current_record
    return {
        "name": receipt.name,
        "id": key_file.tenant_id,
        "url": tenant.url or key_file.url,
        "plan": receipt.plan,
        "suspended": receipt.suspended,
        "released": receipt.released,
        "erased": record.erased,
        "generation": record.generation,
        "signed_time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(receipt.signed_time)),
        **tenant.terms.summary(),
        "record": record.number,
        "revocations": len(record.revocations),
    }
