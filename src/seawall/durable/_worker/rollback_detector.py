"""A deadlock on MySQL ends the whole transaction, and so may an error on SQLite.

A handler that catches it and repeats its last block believes that its earlier ones stand. The detector is a savepoint
that lasts only as long as they do. PostgreSQL needs none, since it refuses all work after an error.
"""

import re

import sqlalchemy as sa

from seawall.durable._db.sql import dialect_of

_ROLLED_BACK = "the database rolled back the earlier writes in tx, and its error was caught"
_COMMENTS = r"(?is)(?:\s|/\*.*?\*/|(?:--|#)[^\n]*)*+"
_CALL = re.compile(_COMMENTS + r"call\b")
_COMMIT = re.compile(_COMMENTS + r"(?:commit|end)\b")
# MySQL commits before each of these, which ends the savepoints as a rollback does.
_COMMITS_BY_ITSELF = re.compile(
    _COMMENTS + r"(?!(?:create|create\s+or\s+replace|drop)\s+temporary\b)"
    r"(?:create|drop|alter|rename|truncate|grant|revoke|lock|flush|(?:analyze|check|optimize|repair)\s+tables?)\b"
)


class RollbackDetector:
    def __init__(self) -> None:
        self._placed_in: sa.RootTransaction | None = None
        self._handler_committed = False

    def follow(self, connection: sa.Connection) -> None:
        dialect = dialect_of(connection.dialect.name)
        if dialect != "postgresql":
            sa.event.listen(connection, "before_cursor_execute", self._before_statement)
        if dialect == "mysql":
            sa.event.listen(connection, "before_cursor_execute", self._before_mysql_statement)
            sa.event.listen(connection, "after_cursor_execute", self._after_mysql_statement)

    def place(self, connection: sa.Connection) -> None:
        if not self._placed_in and dialect_of(connection.dialect.name) != "postgresql":
            connection.exec_driver_sql("SAVEPOINT seawall_witness")
            self._placed_in = connection.get_transaction()

    def handler_committed(self) -> None:
        self.excuse_own_rollback()
        self._handler_committed = True

    def excuse_own_rollback(self) -> None:
        """A rollback that the handler asked for has lost nothing, unless it had called `commit()` before."""
        if self._placed_in and not self._placed_in.is_active and not self._handler_committed:
            self._placed_in = None

    def check_sqlite(self, connection: sa.Connection) -> None:
        """Before each statement, or the release of the handler's next savepoint would be a real commit."""
        driver = connection.connection.driver_connection
        if self._placed_in and connection.dialect.name == "sqlite" and not getattr(driver, "in_transaction", True):
            raise RuntimeError(_ROLLED_BACK)

    def release(self, connection: sa.Connection) -> None:
        """Raises if the writes since `place` are gone."""
        if not self._placed_in:
            return
        try:
            connection.exec_driver_sql("RELEASE SAVEPOINT seawall_witness")
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            raise RuntimeError(_ROLLED_BACK) from error
        self._placed_in = None

    def _before_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        if _COMMIT.match(statement):  # taken for a rollback, it would have every attempt commit and then fail
            self.excuse_own_rollback()
            self.release(connection)

    def _before_mysql_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        may_commit = _may_commit(connection, statement)
        if may_commit or _COMMITS_BY_ITSELF.match(statement):
            self.excuse_own_rollback()
            self.release(connection)
        if may_commit:
            self.place(connection)

    def _after_mysql_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        if _may_commit(connection, statement):
            self._placed_in = None  # it did not fail, so if it ended the transaction, it meant to


def _may_commit(connection: sa.Connection, statement: str) -> bool:
    """A stored procedure may. Not so within a savepoint, which the release of the detector would end too."""
    return bool(_CALL.match(statement)) and not connection.in_nested_transaction()
