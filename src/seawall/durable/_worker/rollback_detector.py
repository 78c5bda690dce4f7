"""`RollbackDetector`, which notices that the database has rolled back a handler's transaction.

A deadlock on MySQL ends the whole transaction, and so may an error on SQLite. A handler that catches the error and goes
on would commit only its later writes. The detector is a savepoint, which disappears in such a rollback. PostgreSQL
needs none, since it refuses all work after an error.
"""

from collections.abc import Callable

import sqlalchemy as sa

from seawall._sql.statements import Effect, effect_of
from seawall.durable._db.sql import dialect_of

_ROLLED_BACK = "the database rolled back the earlier writes in tx, and its error was caught"


class RollbackDetector:
    def __init__(self) -> None:
        self._placed_in: sa.RootTransaction | None = None
        self._handler_committed = self._rolled_back = self._saw_commit = False

    def follow(self, connection: sa.Connection, was_committed: Callable[[sa.Connection], bool]) -> None:
        """A commit on the driver's connection ends the savepoint too. `was_committed` is asked to tell which it was."""
        self._was_committed = was_committed
        sa.event.listen(connection, "before_cursor_execute", self._before_statement)
        if dialect_of(connection.dialect.name) == "mysql":
            sa.event.listen(connection, "after_cursor_execute", self._after_mysql_statement)

    def place(self, connection: sa.Connection) -> None:
        if not self._placed_in and dialect_of(connection.dialect.name) != "postgresql":
            connection.exec_driver_sql("SAVEPOINT seawall_detector")
            self._placed_in = connection.get_transaction()

    def handler_committed(self) -> None:
        self.expect_own_rollback()
        self._handler_committed = True

    def expect_own_rollback(self) -> None:
        """A rollback that the handler asked for has lost nothing, unless it had called `commit()` before."""
        if self._placed_in and not self._placed_in.is_active and not self._handler_committed:
            self._placed_in = None

    def check_sqlite(self, connection: sa.Connection) -> None:
        """Before each statement, or the release of the handler's next savepoint would be a real commit."""
        if connection.dialect.name != "sqlite":
            return
        if not getattr(connection.connection.driver_connection, "in_transaction", True):
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            if self._placed_in:
                self._raise_unless_committed(connection)

    def release(self, connection: sa.Connection) -> None:
        """Raises if the writes since `place` are gone."""
        if self._rolled_back:
            raise RuntimeError(_ROLLED_BACK)
        if not self._placed_in:
            return
        try:
            connection.exec_driver_sql("RELEASE SAVEPOINT seawall_detector")
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            self._raise_unless_committed(connection)
        self._placed_in = None

    def _raise_unless_committed(self, connection: sa.Connection) -> None:
        self._rolled_back = self._rolled_back or self._saw_commit or not self._was_committed(connection)
        if self._rolled_back:
            raise RuntimeError(_ROLLED_BACK)
        self._placed_in = None

    def _before_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        """A commit ends the savepoint too. Taken for a rollback, it would fail an attempt whose writes stand."""
        effect = effect_of(statement, dialect_of(connection.dialect.name))
        may_commit = _may_commit(connection, effect)
        if may_commit or effect & (Effect.COMMIT | Effect.IMPLICIT_COMMIT):
            self.expect_own_rollback()
            self.release(connection)
            self._saw_commit = True  # from now on, `was_committed` would speak of this commit
        if may_commit:
            self.place(connection)

    def _after_mysql_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        if _may_commit(connection, effect_of(statement, "mysql")):
            self._placed_in = None  # it did not fail, so if it ended the transaction, it meant to


def _may_commit(connection: sa.Connection, effect: Effect) -> bool:
    """A stored procedure may. Not so within a savepoint, which the release of the detector would end too."""
    return Effect.POSSIBLE_COMMIT in effect and not connection.in_nested_transaction()
