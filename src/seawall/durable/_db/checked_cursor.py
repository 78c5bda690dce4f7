"""`CheckedCursor`, which keeps a handler on SQLite from acting on rows that it has read after its timeout.

`Link` rolls the transaction back from another thread. A result that is half read then goes on without the rows that
the handler wrote. And sqlite3 may take an interrupted statement for a finished one, as the rollback clears its error.
"""

import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

from seawall.durable._db.link import TIME_IS_UP, Link


class CheckedCursor:
    """Stands in for a sqlite3 cursor, and raises in place of each answer that comes after that rollback."""

    def __init__(self, cursor: Any, link: Link) -> None:
        vars(self).update(_cursor=cursor._cursor if isinstance(cursor, CheckedCursor) else cursor, _link=link)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._checked(next, self._cursor)

    def fetchone(self) -> Any:
        return self._checked(self._cursor.fetchone)

    def fetchmany(self, *size: int, **named: int) -> Any:
        return self._checked(self._cursor.fetchmany, *size, **named)

    def fetchall(self) -> Any:
        return self._checked(self._cursor.fetchall)

    def _checked(self, read: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        try:
            return read(*arguments, **named)
        finally:
            check(self._link)


def check(link: Link) -> None:
    """Raises the driver's own error. On a `TimeoutError`, SQLAlchemy would close the connection under the rollback."""
    if link.has_rolled_back_sqlite:
        raise sqlite3.OperationalError(TIME_IS_UP)
