"""Copying and pickling for objects that stand for shared state, such as a `Dependency` or a `RateLimiter`.

A copy with a breaker and limits of its own would defeat them. So, as with a `logging.Logger`, copying gives the
object itself, and unpickling gives the receiving process's one counterpart. Only the arguments travel, never the state.
"""

import os
from typing import Any, Self

from seawall._util.registry import Registry

_MOST_RECEIVED = 1000


class PerProcess:
    def _remember_arguments(self, **arguments: Any) -> None:
        """Call this at the end of `__init__`, with the keywords that would make the object again."""
        self._arguments, self._identity = arguments, os.urandom(16)
        _all.add(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _counterpart, (type(self), self._identity, self._arguments)


_all: Registry[PerProcess] = Registry()
# Kept alive, so that the tasks that a pool's worker receives one after another share one state.
_received: dict[bytes, PerProcess] = {}


def _counterpart(kind: type[PerProcess], identity: bytes, arguments: dict[str, Any]) -> PerProcess:
    """The original, or else the one that this process made with the same arguments, or else a new one."""
    if (known := _received.get(identity)) is not None:
        return known
    candidates = [each for each in _all.living() if type(each) is kind and each._identity not in _received]
    for each in candidates:
        if each._identity == identity:
            return each
    alike = [each for each in candidates if each._arguments == arguments]
    if len(alike) == 1:
        found = alike[0]
    else:
        found = kind(**arguments)
        found._identity = identity
    for oldest in list(_received)[: 1 - _MOST_RECEIVED]:
        _received.pop(oldest, None)
    return _received.setdefault(identity, found)
