"""The oldest version of a library that the project may run with, since defaults change between versions."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from seawall._check.reading.sources import Unreadable, read_text

_MOST_BYTES = 20_000_000
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock")
_FILES = (*_LOCKS, "*requirements*.txt", "requirements/*.txt", "constraints*.txt", "pyproject.toml", "Pipfile")


class Versions:
    def __init__(self, root: Path, warnings: list[str]) -> None:
        self._root = root
        self._warnings = warnings
        self._by_folder: dict[Path, dict[str, Version]] = {}

    def oldest(self, package: str, used_in: Path) -> Version | None:
        """The nearest folder that names a version decides, and in it a lock file comes first."""
        for folder in used_in.parents:
            if folder not in self._by_folder:
                self._by_folder[folder] = self._read(folder)
            if version := self._by_folder[folder].get(package):
                return version
            if folder == self._root:
                break
        return None

    def _read(self, folder: Path) -> dict[str, Version]:
        found: dict[str, Version] = {}
        for pattern in _FILES:
            floors = [floor for file in sorted(folder.glob(pattern)) for floor in self._floors_in(file)]
            for name, version in sorted(floors):
                found.setdefault(name, version)
        return found

    def _floors_in(self, file: Path) -> Iterator[tuple[str, Version]]:
        try:
            for name, version in _floors(file.name, read_text(file, _MOST_BYTES)):
                with suppress(InvalidVersion):
                    yield canonicalize_name(name), Version(version)
        except (Unreadable, ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            self._warnings.append(f"{file}: its versions were not read: {error}")


def _floors(name: str, text: str) -> Iterator[tuple[str, str]]:
    if name.endswith(".txt"):
        yield from _requirements([re.split(r"\s(?:#|--|\\)", line)[0] for line in text.splitlines()])
        return
    document = json.loads(text) if name == "Pipfile.lock" else tomllib.loads(text)
    if name.startswith("Pipfile"):
        yield from _table(document.get("default") or document.get("packages", {}))
    elif name == "pyproject.toml":
        project = document.get("project", {})
        for group in (project.get("dependencies", []), *project.get("optional-dependencies", {}).values()):
            yield from _requirements(group)
        yield from _table(document.get("tool", {}).get("poetry", {}).get("dependencies", {}))
    else:
        for package in document.get("package") or document.get("packages", []):
            yield package["name"], package.get("version", "")


def _requirements(lines: list[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        with suppress(InvalidRequirement, InvalidVersion):  # Comments, options and paths name no version.
            requirement = Requirement(line.strip())
            lower = (each for each in requirement.specifier if each.operator in ("==", "===", ">=", "~=", ">"))
            if bounds := [each.version.removesuffix(".*") for each in lower]:
                yield requirement.name, max(bounds, key=Version)


def _table(table: dict[str, object]) -> Iterator[tuple[str, str]]:
    for name, entry in table.items():
        constraint = entry.get("version", "") if isinstance(entry, dict) else entry
        if floor := re.match(r"[\^~=> ]*(\d[\d.]*\d|\d)", str(constraint)):
            yield name, floor[1]
