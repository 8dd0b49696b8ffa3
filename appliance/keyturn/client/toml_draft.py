"""Editing a TOML file that a person keeps, leaving every other line where it was."""

import io
from collections.abc import Sequence
from typing import Any

import tomlkit

BOM = "\ufeff"


class Draft:
    """Each table is parsed alone, with the comments above it.

    Given the whole file, tomlkit gathers scattered [[tables]], and puts new lines between a
    comment and the header that it explains.
    """

    def __init__(self, text: str) -> None:
        self._bom = BOM if text.startswith(BOM) else ""
        self._newline = "\r\n" if 0 < text.count("\r\n") == text.count("\n") else "\n"
        text = text.removeprefix(BOM).replace(self._newline, "\n").removesuffix("\n") + "\n"
        sections, self._closing_comments = [""], ""
        for line in io.StringIO(text, newline="\n"):
            self._closing_comments += line
            if line.lstrip().startswith("["):
                sections.append("")
            if line.strip()[:1] not in ("", "#"):
                sections[-1] += self._closing_comments
                self._closing_comments = ""
        self._sections: list[Any] = [*map(tomlkit.parse, sections)]

    def __str__(self) -> str:
        text = "".join(section.as_string() for section in self._sections) + self._closing_comments
        return self._bom + text.replace("\n", self._newline)

    def values(self, name: str) -> list[Any]:
        """What each section has under a top-level name, to change in place."""
        return [section[name] for section in self._sections if name in section]

    def has_tables(self, name: str) -> bool:
        return any(name in section for section in self._sections[1:])

    def extend(self, name: str, values: Sequence[object]) -> None:
        if self.has_tables(name):
            end = 1 + max(at for at, section in enumerate(self._sections) if name in section)
            self._sections[end:end] = [_section({name: [value]}) for value in values]
        else:
            self._sections[0].setdefault(name, tomlkit.array().multiline(True))
            self._sections[0][name].extend(values)

    def add_table(self, name: str, table: dict[str, Any], comment: str) -> None:
        closing, self._closing_comments = self._closing_comments, ""
        self._sections += [tomlkit.parse(closing), _section({name: table}, f"# {comment}\n")]

    def remove_tables(self, name: str) -> None:
        self._sections[1:] = [section for section in self._sections[1:] if name not in section]


def _section(content: dict[str, Any], comment: str = "") -> tomlkit.TOMLDocument:
    return tomlkit.parse(f"\n{comment}{tomlkit.dumps(content)}")
