"""UEFI executables: the unified kernel image, and the kernel inside it."""

import pefile

from keyturn.errors import InputError

CERTIFICATES = pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_SECURITY"]


class Executable:
    def __init__(self, data: bytes, name: str) -> None:
        self._data = data
        try:
            self._headers = pefile.PE(data=data, fast_load=True)
            self._certificates = self._headers.OPTIONAL_HEADER.DATA_DIRECTORY[CERTIFICATES]
        except pefile.PEFormatError, IndexError:
            raise InputError(f"{name} is not a UEFI executable") from None
        sections = self._headers.sections
        ends = [section.PointerToRawData + section.SizeOfRawData for section in sections]
        ends.append(self._certificates.VirtualAddress + self._certificates.Size)
        if len(sections) < self._headers.FILE_HEADER.NumberOfSections or max(ends) > len(data):
            raise InputError(f"{name} is cut short; copy or build it again")

    def sections(self) -> dict[str, bytes]:
        """Each section as it lies in memory. Of two with one name, the first counts."""
        return {
            section.Name.rstrip(b"\0").decode("latin-1"): (
                self._stored(section)[: section.Misc_VirtualSize].ljust(
                    section.Misc_VirtualSize, b"\0"
                )
            )
            for section in reversed(self._headers.sections)
        }

    def authenticode(self) -> bytes:
        """The bytes that firmware measures: all but the checksum and any signature."""
        optional = self._headers.OPTIONAL_HEADER
        checksum = optional.get_field_absolute_offset("CheckSum")
        certificates = self._certificates.get_file_offset()
        sections = sorted(self._headers.sections, key=lambda section: section.PointerToRawData)
        end = optional.SizeOfHeaders + sum(section.SizeOfRawData for section in sections)
        return b"".join(
            [
                self._data[:checksum],
                self._data[checksum + 4 : certificates],
                self._data[certificates + 8 : optional.SizeOfHeaders],
                *map(self._stored, sections),
                self._data[end : len(self._data) - self._certificates.Size],
            ]
        )

    def _stored(self, section: pefile.SectionStructure) -> bytes:
        start = section.PointerToRawData
        return self._data[start : start + section.SizeOfRawData]
