"""Which of the project's files an import means, with no knowledge of `sys.path`."""

import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from seawall._check.model.scopes import LexicalScope


class Imports:
    """A module or package is known by its location: its path with no `.py` or `/__init__.py`."""

    def __init__(self, modules: Iterable[LexicalScope], libraries: Collection[str]) -> None:
        self.modules: dict[str, LexicalScope] = {}
        self._packages: set[str] = set()
        self._outside = {*libraries, *sys.stdlib_module_names}
        self._top_level: dict[str, list[str]] = {}
        self._is_package: dict[Path, bool] = {}
        self._roots: dict[Path, list[str]] = {}
        for module in modules:
            path = module.source.path
            location = path.parent if path.name == "__init__.py" else path.with_suffix("")
            self.modules[str(location)] = module
            for place in (location, *location.parents):
                if str(place) in self._packages:
                    break
                self._packages.add(str(place))
                if not self._package(place.parent):
                    self._top_level.setdefault(place.name, []).append(str(place))

    def exists(self, location: str) -> bool:
        return location in self._packages

    def locate(self, name: str, importer: Path) -> tuple[str, list[str]] | None:
        """Where a dotted name starts in the project and the names that follow, or None if it is a library's."""
        if level := len(name) - len(name.lstrip(".")):
            return str(importer.parents[min(level, len(importer.parents)) - 1]), name[level:].split(".")
        top, *rest = name.split(".")
        for folder in self._search_path(importer):
            place = os.path.join(folder, top)
            if place in self._packages:
                inside = place in self.modules and str(importer).startswith(place + os.sep)
                if (inside or top not in self._outside) and self._has(place, rest):
                    return place, rest
        places = [] if top in self._outside else self._top_level.get(top, [])
        return next(((place, rest) for place in places[:20] if self._has(place, rest)), None)

    def _search_path(self, importer: Path) -> list[str]:
        if importer not in self._roots:
            self._roots[importer] = [str(folder) for folder in importer.parents if not self._package(folder)]
        return self._roots[importer]

    def _has(self, place: str, rest: list[str]) -> bool:
        """A library may share its first name with a package of the project; its modules tell them apart."""
        if not rest or os.path.join(place, rest[0]) in self._packages:
            return True
        return place in self.modules and (len(rest) == 1 or rest[0] in self.modules[place].bindings)

    def _package(self, folder: Path) -> bool:
        if folder not in self._is_package:
            # A stray __init__.py beside the project's own files does not make its root a package.
            is_root = any(os.path.exists(folder / name) for name in ("pyproject.toml", "requirements.txt", "manage.py"))
            self._is_package[folder] = os.path.exists(folder / "__init__.py") and not is_root and folder.name != "src"
        return self._is_package[folder]
