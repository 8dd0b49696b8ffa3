"""What a build's registers will show once it has booted, computed from its files."""

from keyturn.errors import InputError
from keyturn.image.build import Build
from keyturn.image.measure import snp, tdx
from keyturn.image.measure.tables import HostTables
from keyturn.image.measure.uki import pcrs
from keyturn.image.shape import Shape
from keyturn_attestation.claims import Image, Platform

__all__ = ["HostTables", "images", "pcrs"]

NO_TABLES = "RTMR0 covers the host's ACPI and SMBIOS tables, so a TDX image needs --tdx-tables"


def images(build: Build, shape: Shape, tables: HostTables | None = None) -> dict[Platform, Image]:
    """Each as a policy pins it. Without the host's tables there is none for TDX."""
    found: dict[Platform, Image] = {"azure": pcrs(build)}
    if build.description().profile == "simulated":
        if tables:
            raise InputError(f"{build.folder} is a simulated build, which does not boot on TDX")
        return found
    found["snp"] = {"measurement": snp.launch_digest(build, shape)}
    if tables:
        if (size := tables.memory_gib()) != shape.memory_gib:
            raise InputError(
                f"{tables.folder} is from a machine with {size} GiB, not {shape.memory_gib}; "
                "give its size with --memory-gib"
            )
        found["tdx"] = dict(
            sorted({**tdx.registers(build), "rtmr0": tdx.rtmr0(build, tables)}.items())
        )
    return found
