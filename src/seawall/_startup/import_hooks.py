"""Calls a function when a module has been imported, without importing the module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]

_callbacks: dict[str, list[Callback]] = {}


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback` once with the module `name`: now if it is loaded, or else as soon as its code has run.

    The callback runs before the `import` statement returns, and an error that it raises fails that import.
    """
    module = sys.modules.get(name)
    if module is not None:
        callback(module)
        return
    _callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Lets the other finders locate a watched module, and wraps the loader that they choose."""

    def __init__(self) -> None:
        # Other tools' finders also ask every finder in turn, which would come back here for ever.
        # Python locks each module while it imports it, so one thread at a time uses a name.
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _Loader:
    """Runs a module through its real loader, and then its callbacks."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # Libraries that read their own data files look at the loader's type.
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        name = self._spec.name
        for callback in _callbacks.pop(name, ()):
            # A module may put another object in its own place.
            callback(sys.modules.get(name, module))


_FINDER = _Finder()
