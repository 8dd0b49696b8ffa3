"""What a machine lacks to serve, and collateral for one that cannot fetch its own."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyturn.cli.common import Config, Json, progress, show, show_checks
from keyturn.errors import InputError, KeyturnError

if TYPE_CHECKING:
    from keyturn.settings import Settings
    from keyturn_attestation.claims import Check

APPLIANCE_PACKAGES = ("vllm", "torch", "flask", "gevent", "gunicorn", "pynvml")


def doctor(
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Say what this machine lacks to serve on real hardware."""
    from dataclasses import asdict

    from keyturn.attester.hardware import machine
    from keyturn.files import home
    from keyturn_attestation.claims import Check
    from keyturn_attestation.collect.devices import survey

    checks, devices = survey()
    settings_check, settings = _read_settings(config or home() / "appliance.toml")
    checks += [_check_install(), settings_check]
    if devices and settings:
        real = machine(devices, settings.collateral)
        with progress("Verifying this machine"):
            checks += real.verify_gpus() + real.verify_cpu()
    else:
        checks.append(Check("verification", None, "needs the hardware and the settings"))

    ready = all(check.passed for check in checks)
    summary = "This machine can serve." if ready else "This machine cannot serve yet."
    if not devices:
        summary += " To try keyturn with no protection from the host: keyturn serve --simulate"
    if not as_json:
        show_checks(checks)
    show({"ready": ready, "checks": [asdict(check) for check in checks]}, as_json, summary)
    raise typer.Exit(0 if ready else 1)


def collateral(
    needs: Annotated[
        Path, typer.Argument(metavar="NEEDS", help="collateral/needs.json in the appliance's home.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Filled, or refreshed.")],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings that name mirrors to ask.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fetch collateral for an appliance that has no route to the vendors."""
    from keyturn.files import read_json, read_toml
    from keyturn.settings import Settings
    from keyturn_attestation import roots
    from keyturn_attestation.collect.collateral import Collateral, Needs
    from keyturn_attestation.collect.sources import CollateralSettings
    from keyturn_attestation.errors import CollectionFailed

    sources = read_toml(config, Settings).collateral if config else CollateralSettings()
    fetcher = Collateral(sources.model_copy(update={"folder": None}), folder, roots.vendor_roots())
    failures = []
    with progress("Asking the vendors"):
        for bare in read_json(needs, Needs).parts:
            try:
                fetcher.complete(bare)
            except CollectionFailed as error:
                failures.append(str(error))
    if failures := failures + fetcher.troubles:
        raise KeyturnError("; ".join(dict.fromkeys(failures)))
    text = f"{folder} is current. OCSP answers last a day, so repeat this every few hours."
    show({"folder": str(folder)}, as_json, text)


def _check_install() -> Check:
    from keyturn_attestation.claims import Check

    if missing := [name for name in APPLIANCE_PACKAGES if not find_spec(name)]:
        advice = f"no {', '.join(missing)}: install keyturn with its `appliance` extra"
        return Check("appliance extra", False, advice)
    return Check("appliance extra", True, "installed")


def _read_settings(path: Path) -> tuple[Check, Settings | None]:
    from keyturn.catalogue import read_catalogue
    from keyturn.files import read_toml
    from keyturn.settings import Settings
    from keyturn_attestation.claims import Check

    if not path.exists():
        return Check("settings", False, f"there is no {path}; run `keyturn operator init`"), None
    try:
        settings = read_toml(path, Settings).relative_to(path.parent.absolute())
        read_catalogue(settings.sharing.catalogue)
    except InputError as error:
        return Check("settings", False, str(error)), None
    return Check("settings", True, str(path)), settings
