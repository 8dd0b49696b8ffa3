import re
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal

import typer

from keyturn.cli import measure
from keyturn.cli.common import Config, Json, group, progress, show
from keyturn.errors import InputError

app = group("Pack, boot and measure the VM image.")

DiskFolder = Annotated[
    Path | None, typer.Option("--disks", metavar="DIR", help="Default: disks in the home.")
]
BUILT = Path("build/image")


@app.command()
def pack(
    folder: measure.Folder = BUILT,
    config: Config = None,
    disk_folder: DiskFolder = None,
    state_gib: Annotated[
        int | None,
        typer.Option(min=1, max=16_000, help="Of a new state disk. Default: 16, and parking's."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the disks for the settings, the model and the state, and print the pins."""
    from keyturn.files import home
    from keyturn.image import disks
    from keyturn.image.build import Build
    from keyturn.settings import find_settings

    packed = disks.Disks(disk_folder or home() / "disks")
    with progress("Packing"):
        pins = disks.pack(Build(folder), find_settings(config), packed, state_gib)
    facts = pins | {"disks": str(packed.folder)}
    if Build(folder).description().profile == "simulated":
        facts["policy"] = str(packed.policy)
    show(facts, as_json, "\n".join(f"{name:<9} {value}" for name, value in facts.items()))


@app.command()
def boot(
    folder: measure.Folder = BUILT,
    disk_folder: DiskFolder = None,
    machine: Annotated[
        Literal["snp", "tdx", "emulated"] | None,
        typer.Option(help="The simulated image is emulated; the other needs snp or tdx."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The GPU's, such as 0000:41:00.0.")
    ] = None,
    cpus: Annotated[int | None, typer.Option(min=1, help="Default: 16; emulated, 2.")] = None,
    cpu_type: Annotated[str | None, typer.Option(help="For snp. Default: EPYC-Genoa.")] = None,
    memory_gib: Annotated[
        int | None, typer.Option(min=1, help="Default: 128; emulated, 6.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Default: the settings'; emulated, 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Default: the settings'.")
    ] = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the command line, and start nothing.")
    ] = False,
) -> None:
    """Run the image under QEMU until SIGTERM."""
    from keyturn import logs
    from keyturn.files import home
    from keyturn.image import boot as booting
    from keyturn.image.build import Build
    from keyturn.image.disks import Disks
    from keyturn.image.qemu import Vm
    from keyturn.image.shape import Shape

    build, disks = Build(folder), Disks(disk_folder or home() / "disks")
    if emulated := build.description().profile == "simulated":
        if gpu or machine not in (None, "emulated"):
            raise InputError("the simulated image boots only emulated, and with no GPU")
    elif machine in (None, "emulated"):
        raise InputError("the h100 image needs --machine snp or --machine tdx")
    elif not re.fullmatch(r"([0-9a-fA-F]{4}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]", gpu or ""):
        raise InputError("--gpu takes the GPU's address, as `lspci -D -d 10de:` shows it")
    settings = disks.packed_settings()
    typed = {"cpus": cpus, "cpu_type": cpu_type, "memory_gib": memory_gib}
    shape = Shape(cpus=2, memory_gib=6) if emulated else Shape()
    shape = replace(shape, **{name: value for name, value in typed.items() if value})  # type: ignore[arg-type]
    try:
        address = IPv4Address(host or ("127.0.0.1" if emulated else settings.host))
    except ValueError:
        raise InputError("QEMU forwards a port only from an IPv4 address; give --host") from None
    vm = Vm(build, disks, machine or "emulated", shape, str(address), port or settings.port, gpu)
    if only_print:
        return typer.echo(booting.script(vm))
    logs.start("boot")
    return booting.run(vm)


measure.attach(app)
