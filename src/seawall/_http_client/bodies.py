"""Tracks the sources of a request's body, so that the request is sent again with the same bytes or not at all.

A file that has been read to its end would otherwise go out empty, and the server might well accept that.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

_IN_MEMORY = (bytes, bytearray, memoryview, str, list, tuple, type(None))
_CHUNK_BYTES = 64 * 1024


class Body:
    """Where a request's bytes come from: values in memory, files, or iterators that can be read only once."""

    def __init__(self, sources: Iterable[object] = ()) -> None:
        self.used = False
        self._starts = [(source, _position(source)) for source in sources if not isinstance(source, _IN_MEMORY)]

    @property
    def is_in_memory(self) -> bool:
        return not self._starts

    def can_rewind(self) -> bool:
        return not self.used or all(None not in (start, _position(source)) for source, start in self._starts)

    def rewind(self) -> bool:
        """Get ready to be sent from the start. False if that cannot be done."""
        if self.used:
            if not all(_seek(source, start) for source, start in self._starts):
                return False
            self.used = False
        return True


def peek(source: Any) -> Iterator[bytes | None]:
    """The bytes that a source would give, leaving it as it was. Gives None for one that can be read only once."""
    if isinstance(source, list | tuple):
        for part in source:
            yield from peek(part)
    elif isinstance(source, _IN_MEMORY):
        yield source.encode(errors="surrogatepass") if isinstance(source, str) else bytes(source or b"")
    elif (start := _position(source)) is None or not hasattr(source, "read"):
        yield None
    else:
        while chunk := source.read(_CHUNK_BYTES):
            yield from peek(chunk)
        source.seek(start)


def _position(source: Any) -> int | None:
    try:
        if inspect.iscoroutinefunction(source.seek) or (hasattr(source, "seekable") and not source.seekable()):
            return None
        return int(source.tell())
    except (AttributeError, OSError, ValueError):
        return None


def _seek(source: Any, position: int | None) -> bool:
    if position is None:
        return False
    try:
        source.seek(position)
    except (OSError, ValueError):
        return False
    return True
