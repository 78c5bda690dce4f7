"""Sees the SQL that an application runs directly on a driver, through a subclass whose methods report before they run.

Django's adapter uses it for the driver under its connections, and `seawall.auto` for a driver with no ORM above it.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any

# Given a connection or cursor, the name of the method that is about to run, and its positional arguments.
Watcher = Callable[[Any, str, tuple[Any, ...]], None]

# Stands for SQL whose text is not known. It is taken for a write.
UNKNOWN = "SQL"

# The drivers' methods that run SQL, each with a statement that has the same effect. `{}` is the first argument.
_STATEMENTS = {
    **dict.fromkeys(("execute", "executemany", "query", "copy", "copy_expert", "stream"), "{}"),
    "executescript": "COMMIT; {}",
    "begin": "BEGIN",
    "transaction": "BEGIN",
    "commit": "COMMIT",
    "rollback": "ROLLBACK",
    "callproc": "CALL",
    "copy_from": "COPY",
}


def text_of(sql: Any, cursor_or_driver: Any) -> str:
    """A driver also takes bytes, and psycopg a statement that is composed of parts."""
    if isinstance(sql, str):
        return sql
    with suppress(Exception):  # If it is no statement, the driver will say so.
        return sql.decode("latin-1") if isinstance(sql, bytes) else str(sql.as_string(cursor_or_driver))
    return UNKNOWN


def statement_of(owner: Any, method: str, arguments: tuple[Any, ...]) -> str:
    """The SQL that a method is about to run. One that is not in the table takes its SQL as `execute` does."""
    template = _STATEMENTS.get(method, "{}")
    if "{}" not in template:
        return template
    text = text_of(arguments[0], owner) if arguments else UNKNOWN
    return text if template == "{}" else template.format(text)


# The cache is bounded because tracing libraries make a new class of cursor for each connection.
@lru_cache(maxsize=64)
def watched_class(kind: type, watcher: Watcher) -> type:
    def reporting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def report_and_run(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            watcher(self, name, arguments)
            return method(self, *arguments, **keywords)

        return report_and_run

    methods = {name: method for name in _STATEMENTS if callable(method := getattr(kind, name, None))}
    return subclass(kind, **{name: reporting(name, method) for name, method in methods.items()})


def subclass(kind: type, *further_bases: type, **methods: Callable[..., Any]) -> type:
    """It has the name of `kind`, and its instances have the same layout."""
    likeness = {"__module__": kind.__module__, "__doc__": kind.__doc__, "__slots__": ()}
    return type(kind.__name__, (kind, *further_bases), likeness | methods)


def is_called_from(packages: tuple[str, ...], depth: int = 1) -> bool:
    """Whether the function that asks was called by one of these packages. A watcher asks with a `depth` of 2."""
    caller = sys._getframe(depth).f_back
    return caller is not None and bool(caller.f_globals.get("__name__", "").startswith(packages))
