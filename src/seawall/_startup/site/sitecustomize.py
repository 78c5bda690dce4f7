"""Python imports this at start-up, because `launch.environment` puts its folder first on `PYTHONPATH`.

It installs Seawall's hooks, and then runs the `sitecustomize` that it hid, if there is one. It is written so that an
old Python can read it and say that it is too old.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_SOURCE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_COULD_NOT_RUN = 2


def _load(name: str) -> object:
    """Import one of Seawall's modules or packages by its path, without running its parent packages."""
    if name not in sys.modules:
        base = os.path.join(_SOURCE_ROOT, *name.split("."))
        path = os.path.join(base, "__init__.py") if os.path.isdir(base) else base + ".py"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _stay_first_across_exec() -> None:
    """`opentelemetry-instrument` and its like put their own `sitecustomize` first, and then call `os.execl`."""
    execv = os.execv

    def execv_with_hooks(path, arguments):  # type: ignore[no-untyped-def]
        folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if _HERE in folders:
            os.environ["PYTHONPATH"] = os.pathsep.join([_HERE] + [each for each in folders if each != _HERE])
        execv(path, arguments)

    os.execv = execv_with_hooks


def _install_hooks() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        if os.environ.get("SEAWALL_STARTUP_PID") == str(os.getpid()):
            raise RuntimeError("Seawall needs Python 3.11 or later")
        # This may be a tool that the service runs, such as the system's Python, so it is not stopped.
        sys.stderr.write("seawall: " + sys.executable + " is older than Python 3.11, and runs without Seawall.\n")
        return
    _load("seawall._startup")
    for name in os.environ.get("SEAWALL_STARTUP_HOOKS", "").split():
        _load(name).install()  # type: ignore[attr-defined]
    _stay_first_across_exec()


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    this_module = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


if __name__ == "sitecustomize":
    try:
        _install_hooks()
    except Exception as error:
        # Python would print the error and carry on, and the program would then run without the hooks.
        sys.stderr.write("seawall: could not start in " + sys.executable + ": " + str(error) + "\n")
        sys.stderr.flush()
        os._exit(_COULD_NOT_RUN)
    _run_hidden_sitecustomize()
