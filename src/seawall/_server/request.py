"""One view of a request, so that a `key=` or `priority=` function works under any framework."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Proxies and browsers split these over several lines, and every reader joins them.
_LISTS = {"x-forwarded-for": ", ", "forwarded": ", ", "cookie": "; "}


class Headers(Mapping[str, str]):
    """Answers to a name in any letter case. Repeated headers are joined in order, as HTTP allows.

    `misled` is true once a header was read that the client gave several values, of which a framework takes only one.
    """

    __slots__ = ("_disputed", "_values", "misled")

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        pairs = list(pairs)
        self._values = {name.lower(): value for name, value in pairs}
        self._disputed: set[str] = set()
        self.misled = False
        if len(self._values) < len(pairs):
            self._join_repeats(pairs)

    def _join_repeats(self, pairs: list[tuple[str, str]]) -> None:
        repeats: dict[str, list[str]] = {}
        for name, value in pairs:
            repeats.setdefault(name.lower(), []).append(value)
        self._disputed = {name for name, values in repeats.items() if name not in _LISTS and len(set(values)) > 1}
        for name, values in repeats.items():
            if name in _LISTS or name in self._disputed:
                self._values[name] = _LISTS.get(name, ", ").join(values)

    def __getitem__(self, name: str) -> str:
        if (name := name.lower()) in self._disputed:
            self.misled = True
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Headers({', '.join(self._values)})"  # names only: the values hold secrets


class Request:
    """`peer` is the address of the socket's other end, and `raw` the ASGI scope or the WSGI environ."""

    __slots__ = ("headers", "method", "path", "peer", "raw")

    def __init__(
        self,
        method: str = "GET",
        path: str = "/",
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        peer: str | None = None,
        raw: Any = None,
    ) -> None:
        self.method = method
        self.path = path
        self.headers = Headers(headers.items() if isinstance(headers, Mapping) else headers)
        self.peer = peer
        self.raw = raw

    def __repr__(self) -> str:
        return f"Request({self.method!r}, {self.path!r})"


def route_path(scope: Mapping[str, Any]) -> str:
    """An ASGI request's path as the application's router sees it: servers put `root_path` in front."""
    path: str = scope["path"]
    rest = path.removeprefix(scope.get("root_path", "").rstrip("/"))
    return (rest or "/") if rest[:1] in ("", "/") else path
