"""What the host supplies to the image: its settings, its model and a disk for its state."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from keyturn import simulated
from keyturn.engine import quantisation
from keyturn.engine.architectures import backend_for
from keyturn.errors import InputError
from keyturn.files import exists, private_folder, read_json, sync, write_json, write_text
from keyturn.image import settings_disk, volume
from keyturn.image.build import Build
from keyturn.image.measure import pcrs
from keyturn.image.programs import run
from keyturn.model_files import link_model
from keyturn.settings import Settings
from keyturn.supplies import Supplies
from keyturn_attestation.claims import Document
from keyturn_attestation.model_digest import model_digest, model_files

DEVICES = {"h100": "cuda", "simulated": "cpu"}
STATE_GIB = 16  # besides parked caches


class _PackedModel(Document):
    digest: str
    seal: volume.Seal


@dataclass(frozen=True)
class Disks:
    folder: Path

    @property
    def settings(self) -> Path:
        return self.folder / "settings.raw"

    @property
    def model(self) -> Path:
        return self.folder / "model.raw"

    @property
    def state(self) -> Path:
        return self.folder / "state.raw"

    @property
    def policy(self) -> Path:
        return self.folder / simulated.POLICY

    def packed_settings(self) -> Settings:
        if not exists(self.settings):
            raise InputError(f"there is no {self.settings}; run `keyturn image pack`")
        return settings_disk.settings_of(settings_disk.read(self.settings).supplies, self.settings)


def pack(build: Build, config: Path, disks: Disks, state_gib: int | None = None) -> dict[str, str]:
    """Gives the pins. A state disk that exists is never touched."""
    profile, supplies = build.description().profile, Supplies.gather(config)
    settings = settings_disk.settings_of(supplies, config)
    if settings.engine.device != (device := DEVICES[profile]):
        raise InputError(f'{config}: the {profile} image needs engine.device = "{device}"')
    simulator = simulated.simulator() if profile == "simulated" else None
    if simulator and not simulator.rim:
        raise InputError("the image needs a newer simulator; delete simulator.json in the home")
    gib = _state_gib(settings, disks.state, state_gib)

    with tempfile.TemporaryDirectory(dir=private_folder(disks.folder), prefix=".") as scratch:
        drafts = Disks(Path(scratch))
        model = _pack_model(settings, config.parent, drafts, disks)
        if not exists(disks.state):
            _make_state(drafts.state, gib)
            disks.state.hardlink_to(drafts.state)
    hardware = simulator.model_dump_json() if simulator else None
    disk = settings_disk.SettingsDisk(supplies=supplies, model=model.seal, simulator=hardware)
    settings_disk.write(disks.settings, disk)
    if simulator:
        policy = simulated.policy(pcrs(build), model.digest, settings, simulator.roots)
        write_text(disks.policy, policy, replace=True, secret=False)
    return {"model": model.digest, "operator": settings.operator, "settings": supplies.digest}


def _pack_model(settings: Settings, origin: Path, drafts: Disks, disks: Disks) -> _PackedModel:
    folder, note = drafts.folder / "model", disks.model.with_suffix(".json")
    link_model(settings.model, origin, folder, settings.revision)
    backend_for(folder)  # these two refuse now what the engine would refuse after a boot
    quantisation.options(folder, settings.engine.quantization, settings.engine.device)
    digest = model_digest(folder)
    if exists(disks.model) and exists(note):
        packed = read_json(note, _PackedModel)
        if packed.digest == digest and volume.is_intact(disks.model, packed.seal):
            return packed
    files = {path.relative_to(folder): path.resolve() for path in model_files(folder)}
    packed = _PackedModel(digest=digest, seal=volume.write(files, drafts.model, "keyturn-model"))
    sync(drafts.model)
    drafts.model.replace(disks.model)
    write_json(note, packed, replace=True)
    return packed


def _state_gib(settings: Settings, state: Path, asked: int | None) -> int:
    parked = -(-settings.parking.disk_mib // 1024)
    gib = state.stat().st_size >> 30 if exists(state) else asked or parked + STATE_GIB
    if asked not in (None, gib):
        raise InputError(f"{state} exists with {gib} GiB, and packing never changes it")
    if gib <= parked:
        raise InputError(f"a state disk of {gib} GiB has no room beside parking.disk_mib")
    return gib


def _make_state(path: Path, gib: int) -> None:
    path.touch(0o600)
    run("mkfs.ext4", "-q", "-m5", "-L", "keyturn-state", path, f"{gib}G")
    sync(path)
