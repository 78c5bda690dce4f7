"""Which files are the project's own running code."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from seawall._check import CannotCheck
from seawall._check.reading.settings import CheckSettings
from seawall._check.reading.sources import Unreadable, read_bytes

_NOT_THEIRS = GitIgnoreSpec.from_lines(
    [".*/", "node_modules/", "site-packages/", "__pycache__/", "*_pb2.py", "*_pb2_grpc.py"]
)
_TESTS = GitIgnoreSpec.from_lines(
    [
        *("tests/", "test/", "*[-_]tests/", "e2e/"),
        *("test_*.py", "*_test.py", "*_tests.py", "tests.py", "conftest.py", "locustfile*.py"),
    ]
)
_NOT_RUNNING = GitIgnoreSpec.from_lines(["migrations/", "alembic/", "/setup.py", "noxfile.py"])
_DEPLOYS = re.compile(
    r"(?i)(procfile|dockerfile|containerfile|makefile|justfile)([._-].*)?|(fly|railway)\.toml|(entrypoint|start)"
    r"|.*\.(dockerfile|sh|bash|service|conf|conf\.\w+|nginx)"
)

Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]


@dataclass
class Files:
    python: list[Path] = field(default_factory=list)
    yaml: list[Path] = field(default_factory=list)
    deployment: list[Path] = field(default_factory=list)
    """Start scripts and proxies' settings."""
    tests: list[Path] = field(default_factory=list)
    """Read only to see whether a test reaches an undo."""


def find_files(paths: Iterable[Path], settings: CheckSettings) -> Files:
    """A path that is asked for by name is always read; the exclusions apply to what is under it."""
    files = Files()
    is_alembic = cache(lambda folder: os.path.exists(folder / "script.py.mako"))
    for path, relative in dict(pair for given in paths for pair in _under(given, settings)).items():
        is_test = _TESTS.match_file(relative)
        if is_test and path.suffix == ".py":
            files.tests.append(path)
        is_migration = relative and any(map(is_alembic, path.parents[:2]))
        if settings.include_tests or not (is_test or is_migration or _NOT_RUNNING.match_file(relative)):
            if path.suffix.lower() in (".yaml", ".yml"):
                files.yaml.append(path)
            elif path.suffix.lower() != ".py" and _DEPLOYS.fullmatch(path.name):
                files.deployment.append(path)
            else:
                files.python.append(path)
    return files


def is_wanted(name: str) -> bool:
    return name.lower().endswith((".py", ".yaml", ".yml")) or _DEPLOYS.fullmatch(name) is not None


def _under(given: Path, settings: CheckSettings) -> Iterator[tuple[Path, str]]:
    if given.is_file():
        yield given, ""
        return
    above = [folder for folder in reversed(given.parents) if folder.is_relative_to(settings.root)]
    excluded: Ignores = ((settings.home, _exclusions(settings.exclude)),)
    inherited = (pair for folder in above for pair in _gitignore(folder))
    excluded = () if given != settings.home and _hit(given, "/", excluded) else excluded
    pending = [(given, tuple(pair for pair in inherited if not _hit(given, "/", (pair,))))]
    while pending:
        folder, ignores = pending.pop()
        ignores += _gitignore(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise CannotCheck(f"{folder}: {error.strerror}; add it to exclude to go on without it") from error
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if not is_folder and not (is_wanted(entry.name) and entry.is_file()):
                continue
            path, slash = Path(entry.path), "/" * is_folder
            if _NOT_THEIRS.match_file(entry.name + slash) or any(_hit(path, slash, i) for i in (ignores, excluded)):
                continue
            if not is_folder:
                yield path, path.relative_to(given).as_posix()
            elif not os.path.exists(path / "pyvenv.cfg"):
                pending.append((path, ignores))


def _gitignore(folder: Path) -> Ignores:
    """As for git, a line that is no pattern matches nothing, and so does a file that cannot be read."""
    file = folder / ".gitignore"
    try:
        text = read_bytes(file).decode("utf-8-sig", errors="replace") if os.path.isfile(file) else ""
    except Unreadable:
        return ()
    return ((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))),) if text else ()


def _exclusions(lines: tuple[str, ...]) -> GitIgnoreSpec:
    for line in lines:
        if not _is_pattern(line):
            raise CannotCheck(f"[tool.seawall.check]: exclude: {line!r} is not a pattern; write it as in .gitignore")
    return GitIgnoreSpec.from_lines(lines)


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _hit(path: Path, slash: str, ignores: Ignores) -> bool:
    for folder, patterns in reversed(ignores):  # The nearest file that has an opinion decides.
        if path.is_relative_to(folder):
            verdict = patterns.check_file(path.relative_to(folder).as_posix() + slash).include
            if verdict is not None:
                return verdict
    return False
