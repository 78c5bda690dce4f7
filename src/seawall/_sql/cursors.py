"""Bounds the fetches of server-side cursors and of SQLite's cursors, which do their work as rows are read."""

from collections import deque
from typing import Any

from seawall._sql.database import ProtectedDatabase
from seawall._sql.drivers import DriverConnection

_ROWS_AHEAD = 1000


class BoundedCursor:
    """Stands in for a cursor whose statement has run. Each fetch that reaches the database is a call of its own."""

    def __init__(self, cursor: Any, database: ProtectedDatabase, driver_connection: DriverConnection) -> None:
        self._cursor, self._database, self._driver_connection = cursor, database, driver_connection
        self._rows: deque[Any] = deque()
        self._exhausted = self._abandoned = False
        driver_connection.readers.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def read(self, count: int | None = _ROWS_AHEAD) -> None:
        """Take that many rows, or all, from the real cursor. The caller bounds it."""
        rows = self._cursor.fetchall() if count is None else self._cursor.fetchmany(count)
        self._rows += rows
        self._exhausted = count is None or len(rows) < count

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self._cursor.arraysize if size is None else size
        if (missing := size - len(self._rows)) > 0:
            self._fetch(max(missing, _ROWS_AHEAD) if self._driver_connection.embedded else missing)
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        self._fetch(None)
        return self.fetchmany(len(self._rows))

    def abandon(self) -> None:
        if not (self._exhausted or self._abandoned):
            self._abandoned = True
            self._cursor.close()

    def close(self) -> None:
        self._driver_connection.readers.discard(self)
        self._rows.clear()
        if self._driver_connection.embedded:
            self._cursor.close()
        elif not self._driver_connection.lost:
            self._database.finish(self._driver_connection, self._cursor.close, prepare=False)

    def _fetch(self, count: int | None) -> None:
        if self._abandoned:
            raise self._database.ended_result_error()
        if not self._exhausted:
            self._database.execute(self._driver_connection, "FETCH", lambda: self.read(count))
