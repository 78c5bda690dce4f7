"""Tells the operator of an exception type that keeps passing through a dependency without any rule for it.

Such an error is taken for a bug: it is not retried, not counted, and gets no fallback. If it is in fact how some
library reports an outage, the dependency protects nothing, and nobody would otherwise find out before that outage.
"""

import logging
from collections import Counter

from seawall._calls.classify.known_errors import is_from_known_library
from seawall._util import events

_TIMES_BEFORE_LOGGING = 5
_MOST_TYPES = 100
# The errors of these packages are how an application answers its own callers.
_FRAMEWORKS = frozenset({"django", "rest_framework", "starlette", "werkzeug", "celery", "pydantic_core", "json"})


class UnknownErrors:
    """One dependency's count of each unknown type."""

    def __init__(self, dependency: str) -> None:
        self._dependency = dependency
        self._counts: Counter[str] = Counter()

    def count(self, kind: type[BaseException]) -> None:
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        if kind.__module__ == "builtins" or packages & _FRAMEWORKS or is_from_known_library(kind):
            return
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("__main__.")
        if name not in self._counts and len(self._counts) >= _MOST_TYPES:
            return
        self._counts[name] += 1
        if self._counts[name] == _TIMES_BEFORE_LOGGING:
            message = (
                f"{self._dependency}: {kind.__name__} keeps being raised, and Seawall does not know it, so it is not "
                "retried, not counted by the breaker and gets no fallback. If it means that the dependency is "
                f"unavailable, give the Dependency transient=({name},)"
            )
            events.log(logging.WARNING, ("unknown error", self._dependency, name), message)
