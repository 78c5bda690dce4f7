"""Tells its listeners of SQL that the application is about to run on the driver, where Django's hook does not see it.

The driver's connection, and each cursor that the application takes, gets a subclass whose methods report. Reading
`connection.connection` is not enough to count, as it is with SQLAlchemy: error trackers do that for every query.
"""

import functools
from collections.abc import Callable
from typing import Any

from seawall._sql.watching import UNKNOWN, is_called_from, statement_of, subclass, watched_class
from seawall.django import _drivers, _private_names

# Given the text of the SQL, or a statement that has the same effect.
Listener = Callable[[str], None]

# Django calls these too, and so does a MySQL driver for a cursor. It calls the others only for the application.
_SHARED_METHODS = frozenset(("execute", "executemany", "query", "begin", "transaction", "commit", "rollback"))
_OWN_CODE = ("django.db.", "seawall.", "MySQLdb.", "pymysql.")


class DirectUse:
    """One for each of Django's connections. Get it with `of`."""

    def __init__(self, connection: Any) -> None:
        self.listeners: list[Listener] = []
        self._connection = connection
        _private_names.wrap_method(connection, "get_new_connection", self._open)
        _private_names.wrap_method(connection, "connect", self._connect)
        _private_names.wrap_method(connection, "cursor", self._cursor)
        self._watch_driver()

    @property
    def sees_driver(self) -> bool:
        """False if the connection was opened before it was watched, and its class is written in C."""
        return hasattr(self._connection.connection, "_seawall_tell")

    def _open(self, open_plainly: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
        return open_plainly(_with_python_class(self._connection, arguments))

    def _connect(self, connect: Callable[[], None]) -> None:
        connect()
        self._watch_driver()  # only now, since what sets a new connection up is not a request's write

    def _watch_driver(self) -> None:
        driver = self._connection.connection
        if driver is not None and _drivers.package_of(self._connection) == "psycopg2":
            plain = self._connection.Database.extensions.cursor
            if driver.cursor_factory in (None, plain):
                driver.cursor_factory = _in_python(plain)
        _watch(driver, functools.partial(self._tell, id(driver)))

    def _cursor(self, make_cursor: Callable[[], Any]) -> Any:
        wrapper = make_cursor()
        if not is_called_from(_OWN_CODE):
            tell = functools.partial(self._tell, id(self._connection.connection))
            _watch(wrapper.cursor, tell)
            _watch(getattr(wrapper.cursor, "cursor", None), tell)  # On MySQL, the first was another wrapper.
        return wrapper

    def _tell(self, driver_id: int, sql: str) -> None:
        if id(self._connection.connection) == driver_id:  # Once it is back in a pool, other threads use it.
            for listener in self.listeners:
                listener(sql)


def of(connection: Any) -> DirectUse:
    if "_seawall_direct_use" not in vars(connection):
        connection._seawall_direct_use = DirectUse(connection)
    return connection._seawall_direct_use  # type: ignore[no-any-return]


def _watch(target: Any, tell: Listener) -> bool:
    """False for an object that cannot be changed.

    Methods that were set on the object itself would make a cycle, and a dropped cursor would then keep its locks.
    """
    if not hasattr(target, "__dict__"):
        return False
    is_watched, target._seawall_tell = hasattr(target, "_seawall_tell"), tell
    if not is_watched:
        target.__class__ = _watched_class(target.__class__)
    return True


# Bounded, because OpenTelemetry makes a new cursor class for each connection.
@functools.lru_cache(maxsize=64)
def _watched_class(kind: Any) -> type:
    watched = watched_class(kind, _tell_listeners)
    makes_cursors = callable(getattr(kind, "cursor", None))
    return subclass(watched, cursor=_watching_its_result(kind.cursor)) if makes_cursors else watched


def _tell_listeners(owner: Any, method: str, arguments: tuple[Any, ...]) -> None:
    if method not in _SHARED_METHODS or not is_called_from(_OWN_CODE, depth=2):
        owner._seawall_tell(statement_of(owner, method, arguments))


def _watching_its_result(make_cursor: Callable[..., Any]) -> Callable[..., Any]:
    def cursor(self: Any, /, *arguments: Any, **options: Any) -> Any:
        made = make_cursor(self, *arguments, **options)
        if not is_called_from(_OWN_CODE) and not _watch(made, self._seawall_tell):
            self._seawall_tell(UNKNOWN)
        return made

    return cursor


def _with_python_class(connection: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    package = _drivers.package_of(connection)
    if package == "sqlite3":
        return {"factory": _in_python(connection.Database.Connection), **arguments}
    if package == "psycopg2":
        return {"connection_factory": _in_python(connection.Database.extensions.connection), **arguments}
    return arguments


@functools.cache
def _in_python(kind: type) -> type:
    """The classes of sqlite3 and psycopg2 are written in C, and only an object of a subclass can be watched."""
    return type(kind.__name__, (kind,), {"__module__": kind.__module__})
