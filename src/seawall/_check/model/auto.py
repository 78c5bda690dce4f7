"""The calls that `seawall run` or `seawall.auto.protect` bounds without any change to their code."""

import re
from dataclasses import dataclass
from pathlib import Path

from seawall._check.model.outbound import Outbound
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import argument
from seawall._check.reading.launches import Launch
from seawall._check.result import Context

_PROJECT_FILES = ("pyproject.toml", "requirements.txt", "setup.py", "manage.py", "Dockerfile", "Procfile")
_ENTRY = r"(?<![\w./-])(?:([\w.]+):\w+|([\w./]+)\.py\b|(?:-A|-m|--app) ([\w.]+))"


@dataclass(frozen=True)
class Protection:
    folder: Path
    """The root of the service that is protected. A repository may hold several."""
    seconds: float | None
    context: Context = "request"


class Auto:
    def __init__(self, modules: list[LexicalScope], launches: list[Launch], reader: Reader, root: Path) -> None:
        self._root = root
        paths = [module.source.path for module in modules]
        self._protections = [
            Protection(self._service_of(path), launch.seconds, _context_of(launch))
            for launch in launches
            for path in _entries(launch, paths)
        ]
        for call in reader.calls_named("protect"):
            only_observes = reader.is_only(argument(call, "observe_only"), True)
            if reader.path(call.func) == "seawall.auto.protect" and not only_observes:
                folder = self._service_of(scope_of(call).source.path)
                self._protections.append(Protection(folder, reader.number(argument(call, "timeout", 0))))

    def _service_of(self, file: Path) -> Path:
        folders = (folder for folder in file.parents if folder.is_relative_to(self._root))
        return next((each for each in folders if any((each / name).exists() for name in _PROJECT_FILES)), self._root)

    def of(self, outbound: Outbound) -> dict[Context, float | None]:
        """For each context in which this call is protected, the timeout that it gets there."""
        if not self._protections or not outbound.library.is_patched:
            return {}
        folder = self._service_of(outbound.scope.source.path)
        return {each.context: each.seconds for each in self._protections if each.folder == folder}


def _context_of(launch: Launch) -> Context:
    return "task" if re.search(r"\bcelery\b", launch.command) else "request"


def _entries(launch: Launch, paths: list[Path]) -> list[Path]:
    """The module that a command names, as in `gunicorn shop.wsgi:app`, or else the file that holds the command."""
    names = [next(filter(None, groups)).replace(".", "/").strip("/") for groups in re.findall(_ENTRY, launch.command)]
    endings = tuple(f"/{name}{rest}" for name in names for rest in (".py", "/__init__.py"))
    named = [path for path in paths if path.as_posix().endswith(endings)]
    near = [path for path in named if path.is_relative_to(launch.file.parent)] or named
    return near if len(near) == 1 else [launch.file]
