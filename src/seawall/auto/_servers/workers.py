"""gunicorn and uvicorn. A worker that has loaded the application prints the report, and does not wait for a request."""

from types import ModuleType
from typing import Any

from seawall._util.version_checks import require
from seawall.auto import _patching, _process
from seawall.auto._patching import Function


def patch_gunicorn(module: ModuleType) -> None:
    require("gunicorn", module.Worker, "load_wsgi")
    _patching.wrap(module.Worker, "load_wsgi", _then_begin_work)


def patch_uvicorn(module: ModuleType) -> None:
    require("uvicorn", module.Config, "load")
    _patching.wrap(module.Config, "load", _then_begin_work)


def _then_begin_work(original: Function) -> Function:
    def load(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        _process.begin_work()
        return result

    return load
