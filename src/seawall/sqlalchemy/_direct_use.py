"""Notices that the application has reached past SQLAlchemy for the driver's connection.

What it runs there cannot be seen, so it counts as a commit. Every documented way to the driver leads through the pool's
proxy, which is what `Engine.raw_connection()` and `Connection.connection` return.
"""

import sys
from typing import Any

from seawall._sql.commits import note_commit
from seawall.sqlalchemy._private_names import PoolProxy

_OWN_CODE = ("sqlalchemy.", "seawall.")
_slot = vars(PoolProxy)["dbapi_connection"]
_dbapi_connection_of = _slot.__get__


def watch(proxy: Any) -> None:
    if type(proxy) is PoolProxy:
        proxy.__class__ = _WatchedProxy


def connection_of(proxy: Any) -> Any:
    """The driver's connection behind a proxy, without a look at who is asking. A bare connection is its own."""
    return _dbapi_connection_of(proxy) if type(proxy) is _WatchedProxy else getattr(proxy, "dbapi_connection", proxy)


def _note_unless_own_code() -> None:
    """Looks at the caller of the proxy's method. There is none if `greenlet_spawn` was given the method itself."""
    caller = sys._getframe(1).f_back
    if caller is None or not caller.f_globals.get("__name__", "").startswith(_OWN_CODE):
        note_commit()


class _WatchedProxy(PoolProxy):
    __slots__ = ()

    def _get_dbapi_connection(self) -> Any:
        _note_unless_own_code()
        return _dbapi_connection_of(self)

    dbapi_connection = connection = property(_get_dbapi_connection, _slot.__set__)

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        _note_unless_own_code()
        return super().driver_connection

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        _note_unless_own_code()
        return _dbapi_connection_of(self).cursor(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        found = getattr(_dbapi_connection_of(self), name)
        if callable(found):
            _note_unless_own_code()
        return found
