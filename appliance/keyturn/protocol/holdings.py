"""Which adapters a tenant has, as its record says it: with no name, and in a form that merges."""

import re
from typing import Annotated

from pydantic import Field

from keyturn_attestation.claims import Document

MAX_SERIAL = 0xFFFF_FFFF
REMOVALS_KEPT = 64
NAME_ID = "[0-9a-f]{32}"  # a keyed pseudonym of an adapter's name
# A serial number, then the encrypted file's SHA-256. Of two versions, the later sorts higher.
VERSION = "[0-9a-f]{8}-(?:[0-9a-f]{64}|removed)"
WAITING = ".new"  # ends a file's name until a record has named it
FILE = re.compile(f"({NAME_ID})-({VERSION})({re.escape(WAITING)})?")

NameId = Annotated[str, Field(pattern=f"^{NAME_ID}$")]
Version = Annotated[str, Field(pattern=f"^{VERSION}$")]


def version(serial: int, digest: str = "removed") -> str:
    return f"{serial:08x}-{digest}"


def serial_of(version: str) -> int:
    return int(version[:8], 16)


def file_name(name_id: str, version: str) -> str:
    return f"{name_id}-{version}"


class Holdings(Document):
    """A name's version only ever rises, so any two copies merge."""

    floor: int = Field(default=0, ge=0, le=MAX_SERIAL)  # at which every unlisted name was removed
    versions: dict[NameId, Version] = Field(default={}, max_length=1024)

    def version_of(self, name_id: str) -> str:
        return self.versions.get(name_id) or version(self.floor)

    @property
    def present(self) -> list[str]:
        """Oldest first."""
        names = (name for name, held in self.versions.items() if not held.endswith("removed"))
        return sorted(names, key=self.version_of)

    @property
    def files(self) -> set[str]:
        """The names under which they may lie in their tenant's folder."""
        names = {file_name(name, self.versions[name]) for name in self.present}
        return names | {name + WAITING for name in names}

    @property
    def next_serial(self) -> int:
        return max([self.floor, *map(serial_of, self.versions.values())]) + 1

    def merge(self, other: Holdings) -> Holdings:
        floor = max(self.floor, other.floor)
        versions = {
            name: max(self.version_of(name), other.version_of(name))
            for name in sorted(self.versions | other.versions)
        }
        listed = {name: held for name, held in versions.items() if held != version(floor)}
        return Holdings(floor=floor, versions=listed)

    def covers(self, other: Holdings) -> bool:
        return self.merge(other) == self.merge(self)

    def adding(self, name_id: str, stored: str) -> Holdings:
        return self.merge(Holdings(versions={name_id: stored}))

    def removing(self, name_id: str) -> Holdings:
        """Old removals sink into the floor, so that names which come and go do not fill it."""
        versions = self.versions | {name_id: version(self.next_serial)}
        removals = sorted(held for held in versions.values() if held.endswith("removed"))
        sunk = removals[:-REMOVALS_KEPT]
        return Holdings(
            floor=max([self.floor, *map(serial_of, sunk)]),
            versions={name: held for name, held in sorted(versions.items()) if held not in sunk},
        )

    def emptied(self) -> Holdings:
        return Holdings(floor=self.next_serial) if self.versions else self


NONE = Holdings()
