"""What clients and servers agree on: the metadata, and how methods are named."""

from collections.abc import Iterable
from typing import Any

from seawall._headers import names

# gRPC's own: the milliseconds to wait before a retry. A negative number means "do not retry".
PUSHBACK = "grpc-retry-pushback-ms"
# The handler never ran, so even a write may be sent again. It holds the method's name, so that it means nothing when
# a handler passes on the trailers of some other call.
NOT_PROCESSED = "x-not-processed"
DEGRADED = names.DEGRADED.lower()
# A request's deadline that may yet be lifted, and so cannot be gRPC's own.
TIMEOUT = names.TIMEOUT.lower()


def trailer(metadata: Any, name: str) -> Any:
    return next((value for key, value in metadata or () if key == name), None)


class Methods:
    """True for all, or names such as "Get", "shop.Stock/Get" and "/shop.Stock/Get". Ask it `full_name in methods`."""

    def __init__(self, setting: str, methods: bool | Iterable[str]) -> None:
        self._all = methods is True
        listed: list[Any]
        if isinstance(methods, Iterable) and not isinstance(methods, str):
            listed = list(methods)
        else:
            listed = [] if isinstance(methods, bool) else [methods]
        if not all(isinstance(name, str) for name in listed):
            raise TypeError(f'{setting} must be True, False or method names, as in ["Get"], not {methods!r}')
        self._names = {name.removeprefix("/") for name in listed}

    def __contains__(self, method: str) -> bool:
        return self._all or method.removeprefix("/") in self._names or method.rpartition("/")[2] in self._names
