"""Writing a release policy from an example, and widening one that is in use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock
from pydantic import ValidationError
from tomlkit.exceptions import TOMLKitError

from keyturn.client.manifests import Release, Source
from keyturn.client.toml_draft import BOM, Draft
from keyturn.errors import InputError, KeyturnError, problems
from keyturn.files import expand, parse_toml, read_bytes, read_toml, write_text
from keyturn_attestation.claims import (
    Document,
    Image,
    Manifest,
    Platform,
    Signers,
    Version,
    platform_of,
    version_order,
)
from keyturn_attestation.model_digest import model_digest
from keyturn_policies.pins import Model, Operator, Settings
from keyturn_policies.release import ReleasePolicy

LISTS = ("images", "models", "operators", "settings")
SIMULATED = "These replace the vendors' roots, and count only with KEYTURN_ALLOW_SIMULATED=1."

Pin = str | dict[str, str]


class Pins(Document):
    images: list[Image] = []
    models: list[Model] = []
    operators: list[Operator] = []
    settings: list[Settings] = []
    minimum_version: Version | None = None


@dataclass(frozen=True)
class Outcome:
    path: Path
    added: dict[str, list[Pin]]
    release: Release | None
    notes: list[str]  # what the tenant has yet to decide


def read_pins(models: list[str] | None, **others: list[str] | str | None) -> Pins:
    given = {name: value for name, value in others.items() if value is not None}
    try:
        return Pins.model_validate(given | {"models": [*map(_model_pin, models or [])]})
    except ValidationError as error:
        place, cause = problems(error)[0]
        name = place.partition(".")[0]
        option = name if name == "settings" else name.removesuffix("s").replace("_", "-")
        alternative = ", or a folder that exists" if name == "models" else ""
        raise InputError(f"--{option}: {cause}{alternative}") from None


def init(
    path: Path,
    source: Source,
    pins: Pins,
    platform: Platform | None = None,
    follow: bool = False,
    simulated: Path | None = None,
) -> Outcome:
    simulation = read_toml(simulated, ReleasePolicy) if simulated else None
    if simulation and not simulation.simulated:
        raise InputError(f"{simulated} has no [simulated] table; give simulated-policy.toml")
    defaults = simulation or pins
    models, operators = pins.models or defaults.models, pins.operators or defaults.operators
    if not (models and operators):
        raise InputError("give both --model and --operator: a policy leaves neither open")
    if follow and not source.signers:
        raise InputError("--follow needs a signer: --key, or --identity and --issuer")

    release = source.read()
    manifest = release.manifest
    names = [who.name for who in source.signers.identities] if source.signers else []
    if follow and any(manifest.release in name for name in names):
        raise InputError(
            f"to follow later releases, write {{version}} for {manifest.release} in --identity"
        )
    if simulation and not platform:
        platform = next(iter(simulation.platforms), "snp")
    platform = platform or _only_platform(manifest)
    images = _images_for([platform], manifest)
    added: dict[str, list[Pin]] = {"models": _new(models), "operators": _new(operators)}
    draft = _template(platform, manifest)
    for name, values in added.items():
        draft.values(name)[0].multiline(True).clear()
        draft.extend(name, values)
    if follow and source.signers:
        added["minimum_version"] = [manifest.release]
        draft.remove_tables("images")
        _name_signers(draft.values("releases")[0], source.signers, manifest.release)
    else:
        added["images"] = first, *others = _new(images)
        draft.remove_tables("releases")
        draft.values("images")[0][0].update(first)
        draft.extend("images", others)
    if simulation and simulation.simulated:
        roots = simulation.simulated.model_dump(exclude_defaults=True)
        draft.add_table("simulated", roots, SIMULATED)

    notes = _open_questions(parse_toml(str(draft), ReleasePolicy, path))
    write_text(path, str(draft), secret=False)
    return Outcome(path, added, release, notes)


def add(path: Path, source: Source | None, pins: Pins) -> Outcome:
    read_toml(path, ReleasePolicy)  # a mistyped path must not get a lock file
    target = path.resolve()
    with FileLock(target.with_name(f".{target.name}.lock")):
        policy = read_toml(path, ReleasePolicy)
        release = source.read(also=policy.releases) if source else None
        added = _additions(policy, pins, release.manifest if release else None)
        if added:
            write_text(path, _edited(path, policy, added), replace=True, secret=False)
    notes = []
    if "minimum_version" in added:
        notes.append("an appliance on an older release is refused from now on.")
    if "images" in added or ("minimum_version" in added and policy.images):
        notes.append("a pinned image counts until you delete it, so delete those out of service.")
    return Outcome(path, added, release, notes)


def _model_pin(typed: str) -> str:
    folder = expand(typed)
    try:
        if not typed.strip() or typed.strip().lower().startswith("sha256:") or not folder.is_dir():
            return typed
        if not any(folder.iterdir()):
            raise InputError(f"the model's folder, {folder}, is empty")
        return model_digest(folder)
    except OSError as error:
        raise InputError(f"cannot read the model's folder: {error}") from None


def _platforms(manifest: Manifest) -> list[Platform]:
    return sorted(set(map(platform_of, manifest.images)))


def _only_platform(manifest: Manifest) -> Platform:
    if len(platforms := _platforms(manifest)) > 1:
        raise InputError(f"the release is for {' and '.join(platforms)}; choose with --platform")
    return platforms[0]


def _images_for(platforms: list[Platform], manifest: Manifest) -> list[dict[str, str]]:
    if images := [image for image in manifest.images if platform_of(image) in platforms]:
        return images
    raise KeyturnError(
        f"expected an image for {' or '.join(platforms)} in release {manifest.release}, "
        f"found only {' and '.join(_platforms(manifest))}"
    )


def _new(pins: Sequence[Pin], present: Sequence[Pin] = ()) -> list[Pin]:
    return [pin for at, pin in enumerate(pins) if pin not in present and pin not in pins[:at]]


def _additions(
    policy: ReleasePolicy, pins: Pins, manifest: Manifest | None
) -> dict[str, list[Pin]]:
    platforms = policy.platforms or ["snp"]  # as the simulator's first policies, which name none
    if pins.images and "snp" not in platforms:
        raise KeyturnError(
            f"--image is for snp, and the policy for {' and '.join(platforms)}; use --manifest"
        )
    if pins.settings and not policy.settings:
        raise KeyturnError(
            "the policy accepts any settings, so pinning these would refuse the running appliance; "
            'to pin settings, first write settings = ["sha256:..."] with its present ones'
        )
    floor = policy.releases.minimum_version if policy.releases else None
    raised = pins.minimum_version and _raises(floor, pins.minimum_version)
    floor = pins.minimum_version or floor
    if manifest:
        if floor and version_order(manifest.release) < version_order(floor):
            raise KeyturnError(f"expected release {floor} or later, found {manifest.release}")
        pins = pins.model_copy(update={"images": pins.images + _images_for(platforms, manifest)})
    added = {name: _new(getattr(pins, name), getattr(policy, name) or []) for name in LISTS}
    added["minimum_version"] = [floor] if raised and floor else []
    return {name: values for name, values in added.items() if values}


def _raises(floor: str | None, wanted: str) -> bool:
    if floor is None:
        raise KeyturnError("--minimum-version is for a policy with a signer under [releases]")
    if version_order(wanted) < version_order(floor):
        raise KeyturnError(f"minimum_version is never lowered: it is {floor}, not {wanted}")
    return version_order(wanted) > version_order(floor)


def _open_questions(policy: ReleasePolicy) -> list[str]:
    notes = []
    if policy.simulated:
        notes.append("this policy is for a simulated appliance: set KEYTURN_ALLOW_SIMULATED=1.")
    elif policy.snp:
        notes.append("read about accept_host_acpi. Real hardware is refused while it is false.")
    if policy.azure:
        notes.append("read about accept_guest_state. Azure is refused while it is false.")
    if (policy.snp or policy.azure) and not policy.simulated:
        notes.append("compare minimum_tcb with AMD's latest bulletins.")
    if policy.releases:
        notes.append("raise minimum_version after each upgrade, with `keyturn policy add`.")
    else:
        notes.append("approve each upgrade with `keyturn policy add`, before it is deployed.")
    return notes


def _template(platform: Platform, manifest: Manifest) -> Draft:
    example = (files("keyturn_policies") / "examples" / f"{platform}.toml").read_text("utf-8")
    _, body = example.split("\n\n", 1)  # the heading speaks of placeholders
    return Draft(f"# A policy first written for release {manifest.release}.\n\n{body}")


def _name_signers(table: Any, signers: Signers, release: str) -> None:
    table["identities"].clear()
    table["identities"].extend(who.model_dump(exclude_none=True) for who in signers.identities)
    table["keys"].extend(tomlkit.string(pem, multiline=True) for pem in signers.keys)
    table["minimum_version"] = release


def _edited(path: Path, policy: ReleasePolicy, added: dict[str, list[Pin]]) -> str:
    """The new text, once it is known to mean the old policy and the additions."""
    intended = policy.model_dump()
    with suppress(TOMLKitError, InputError):
        draft = Draft(read_bytes(path).decode())
        for name, values in added.items():
            if name == "minimum_version":
                intended["releases"][name] = values[0]
                for table in draft.values("releases"):
                    if name in table:
                        table[name] = values[0]
            else:
                intended[name] += values
                draft.extend(name, values if draft.has_tables(name) else [*map(_brief, values)])
        text = str(draft)
        if parse_toml(text.removeprefix(BOM), ReleasePolicy, path).model_dump() == intended:
            return text
    raise InputError(f"{path} is laid out in a way that cannot be kept; add the pins by hand")


def _brief(pin: Pin) -> Pin:
    return pin if isinstance(pin, str) else pin.get("measurement", pin)
