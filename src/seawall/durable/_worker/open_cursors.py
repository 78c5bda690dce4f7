"""Closes the cursors that a handler has left half read on SQLite, as when it raises in a loop over a result.

Such a cursor keeps its snapshot through a rollback, and the error's traceback keeps the cursor. Back in the pool, the
connection would read old data, and fail at each write with "database is locked". A connection that is closed
with such a cursor keeps its write lock.
"""

import asyncio
import contextlib
import weakref
from typing import Any

import sqlalchemy as sa

from seawall.sqlalchemy._private_names import await_


class OpenCursors:
    def __init__(self, connection: sa.Connection) -> None:
        # Each lives as long as its statement's result. Not every driver's cursor takes a weak reference.
        self._contexts: weakref.WeakSet[Any] = weakref.WeakSet()
        sa.event.listen(connection, "before_cursor_execute", self._note)
        # SQLAlchemy closes the connection by itself when a call is cancelled, and has no event on it for that.
        self._invalidate = connection.invalidate
        self._closing = asyncio.Lock() if connection.dialect.is_async else None
        connection.invalidate = self._close_and_invalidate  # type: ignore[method-assign]

    def close(self) -> None:
        for context in list(self._contexts):
            with contextlib.suppress(Exception):  # its connection is closed already
                context.cursor.close()

    def _close_and_invalidate(self, exception: BaseException | None = None) -> None:
        """Calls that are cancelled together take turns, since with aiosqlite a second close at once never returns."""
        with contextlib.ExitStack() as afterwards:
            if self._closing:
                await_(self._closing.acquire())
                afterwards.callback(self._closing.release)
            afterwards.callback(self._invalidate, exception)
            self.close()

    def _note(self, connection: object, cursor: object, sql: str, values: object, context: object, *_: object) -> None:
        if context is not None:
            self._contexts.add(context)
