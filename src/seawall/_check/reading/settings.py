"""Where the project starts, and its `[tool.seawall.check]` table."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from seawall._check import CannotCheck
from seawall._check.reading.sources import Unreadable, read_text

_KEYS = {"exclude": list, "ignore": list, "include-tests": bool, "baseline": str}
_KINDS = {list: "a list of strings", bool: "true or false", str: "a string"}


@dataclass(frozen=True)
class CheckSettings:
    root: Path
    """The repository's root, which holds `.msskills` and the outermost `.gitignore`."""
    home: Path
    """The folder to which `exclude` and the baseline's paths are relative."""
    baseline: Path
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    include_tests: bool = False


def repository_root(start: Path) -> Path:
    folders = _folders_above(start)
    for markers in ((".git", ".msskills"), ("pyproject.toml", "setup.py", "requirements.txt")):
        for folder in folders:
            if any((folder / marker).exists() for marker in markers):
                return folder
    return Path.cwd() if Path.cwd() in folders else folders[0]


def read_settings(start: Path, rules: Collection[str]) -> CheckSettings:
    root = repository_root(start)
    for folder in _folders_above(start):
        file = folder / "pyproject.toml"
        if not folder.is_relative_to(root) or not file.is_file():
            continue
        try:
            table = tomllib.loads(read_text(file)).get("tool", {}).get("seawall", {}).get("check")
        except (Unreadable, tomllib.TOMLDecodeError, AttributeError, RecursionError) as error:
            raise CannotCheck(f"{file}: {error}") from error
        if table is not None:
            _validate(table, rules, f"{file}: [tool.seawall.check]")
            baseline = folder / table.get("baseline", "seawall-baseline.json")
            exclude, ignore = tuple(table.get("exclude", ())), tuple(table.get("ignore", ()))
            return CheckSettings(root, folder, baseline, exclude, ignore, table.get("include-tests", False))
    return CheckSettings(root, root, root / "seawall-baseline.json")


def _folders_above(start: Path) -> list[Path]:
    return [start, *start.parents] if start.is_dir() else list(start.parents)


def _validate(table: object, rules: Collection[str], where: str) -> None:
    if not isinstance(table, dict):
        raise CannotCheck(f"{where} must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise CannotCheck(f"{where} has no setting {key!r}; the settings are {', '.join(_KEYS)}")
        items = value if isinstance(value, list) else []
        if not isinstance(value, _KEYS[key]) or not all(isinstance(item, str) for item in items):
            raise CannotCheck(f"{where}: {key} must be {_KINDS[_KEYS[key]]}")
    for rule in table.get("ignore", ()):
        if rule not in rules:
            raise CannotCheck(f"{where}: ignore names {rule!r}, which is no rule; the rules are {', '.join(rules)}")
