"""Times the reads of a WSGI request's body, so that a slow upload counts neither as load nor against the deadline."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from seawall._server.context import RequestContext

_READS = frozenset({"read", "read1", "readinto", "readline", "readlines"})


class Upload:
    """Stands for `wsgi.input`. It has just the methods that the server's own stream has, since frameworks ask."""

    def __init__(self, stream: Any, request_context: RequestContext) -> None:
        self._stream, self._request_context = stream, request_context

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return partial(self._timed, found) if name in _READS else found

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def _timed(self, read: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        began = self._request_context.suspend()
        try:
            return read(*arguments, **keywords)
        finally:
            self._request_context.resume(began)
