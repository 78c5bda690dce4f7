"""The transaction in which a handler runs. `HandlerTransaction` is the seam for an ORM other than SQLAlchemy."""

import re
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from seawall.durable.link import Link, lift_limits, limit_mysql, postgresql_limits
from seawall.durable.sql import Write, autocommits, family_of

_ROLLED_BACK = "the database rolled back the earlier writes in tx, and its error was caught"
_COMMENTS = r"(?is)(?:\s|/\*.*?\*/|(?:--|#)[^\n]*)*+"
_CALL = re.compile(_COMMENTS + r"call\b")
# MySQL commits before each of these, which ends the savepoints as a rollback does.
_COMMITS_BY_ITSELF = re.compile(
    _COMMENTS + r"(?!(?:create|create\s+or\s+replace|drop)\s+temporary\b)"
    r"(?:create|drop|alter|rename|truncate|grant|revoke|lock|flush|(?:analyze|check|optimize|repair)\s+tables?)\b"
)


class HandlerTransaction(Protocol):
    """One attempt's transaction, on the store's database. All but `cut` are called in the handler's thread."""

    # True from when it starts to connect or begin until it has. A failure in that time is not the message's fault.
    beginning: bool

    def open(self) -> Any:
        """What the handler gets as `tx`."""

    def execute(self, write: Write) -> int:
        """Run one of the store's statements after all of the handler's, and return its row count."""

    def commit(self) -> None: ...

    def close(self) -> None:
        """Always called last. It rolls back what is not committed."""

    def cut(self) -> None:
        """The time is up: from now on it must not commit, and it should free its locks. It must not block."""


class SessionTransaction:
    """It begins when first used, so a handler that is calling out holds no connection, and no lock on SQLite.

    For an async handler, `engine` is the `sync_engine` of an async one, and the methods are called through `run_sync`.
    """

    def __init__(self, engine: sa.Engine, timeout: float) -> None:
        self.beginning = False
        self._engine, self._timeout = engine, timeout
        self._link = Link()
        self._connection: sa.Connection | None = None
        # The transaction in which the witness was set.
        self._witnessed: sa.RootTransaction | None = None

    def open(self) -> Session:
        self._session = _HandlerSession(self._engine, **self._session_options())
        return self._session

    def open_async(self) -> AsyncSession:
        session = AsyncSession(sync_session_class=_HandlerSession, **self._session_options())
        self._session = session.sync_session  # type: ignore[assignment]
        return session

    def execute(self, write: Write) -> int:
        if not self._session.is_active:
            raise RuntimeError(
                "a flush failed and rolled back the writes in tx, and its error was caught: "
                "let it through, or make that write inside `with tx.begin_nested()`"
            )
        self._session.flush()
        return self.connection().execute(*write).rowcount

    def commit(self) -> None:
        connection = self.connection()
        self._release_witness(connection)
        self._link.leave_write_lock()
        self._link.check()
        sa.Connection.commit(connection)

    def close(self) -> None:
        connection = self._connection
        self._link.leave_write_lock()
        try:
            self._session.close()
            if connection is not None and not connection.invalidated:
                connection.rollback()
                lift_limits(connection)
        except sa.exc.SQLAlchemyError:
            if connection is not None:
                connection.invalidate()
        finally:
            if connection is not None:
                self._link.release(connection)

    def cut(self) -> None:
        self._link.cut()

    def connection(self) -> sa.Connection:
        self._link.check()
        self.excuse_own_rollback()
        if self._connection is None or not self._connection.in_transaction():
            self.beginning = True
            self._link.leave_write_lock()
            self._connection = self._connection or self._connect()
            self._begin(self._connection)
            self.beginning = False
        elif self._witnessed and _sqlite_has_rolled_back(self._connection):
            raise RuntimeError(_ROLLED_BACK)  # now, or the release of the next savepoint would be a real commit
        return self._connection

    def witnessed_connection(self) -> sa.Connection:
        """A deadlock on MySQL ends the whole transaction, and so may an error on SQLite.

        A handler that catches it and repeats its last block believes that its earlier ones stand. The witness is a
        savepoint that lasts only as long as they do.
        """
        connection = self.connection()
        if not self._witnessed and family_of(connection.dialect.name) != "postgresql":
            connection.exec_driver_sql("SAVEPOINT seawall_witness")
            self._witnessed = connection.get_transaction()
        return connection

    def excuse_own_rollback(self) -> None:
        """A rollback that the handler asked for has lost nothing, unless it had called `commit()` before."""
        if self._witnessed and not self._witnessed.is_active and not self._session.has_committed:
            self._witnessed = None

    def _release_witness(self, connection: sa.Connection) -> None:
        if not self._witnessed:
            return
        try:
            connection.exec_driver_sql("RELEASE SAVEPOINT seawall_witness")
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            raise RuntimeError(_ROLLED_BACK) from error
        self._witnessed = None

    def _before_mysql_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        if _COMMITS_BY_ITSELF.match(statement):
            self.excuse_own_rollback()
            self._release_witness(connection)
        elif _may_commit(connection, statement):
            self.excuse_own_rollback()
            self._release_witness(connection)
            self.witnessed_connection()

    def _after_mysql_statement(self, connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
        if _may_commit(connection, statement):
            self._witnessed = None  # it did not fail, so if it ended the transaction, it meant to

    def _connect(self) -> sa.Connection:
        connection = self._link.connect(self._engine)
        connection.commit = _refuse_commit  # type: ignore[method-assign]
        if family_of(connection.dialect.name) == "mysql":
            sa.event.listen(connection, "before_cursor_execute", self._before_mysql_statement)
            sa.event.listen(connection, "after_cursor_execute", self._after_mysql_statement)
        return connection

    def _session_options(self) -> dict[str, Any]:
        # The handler's own `commit()` then only flushes, and cannot part its effect from the mark.
        return {"join_transaction_mode": "rollback_only", "expire_on_commit": False, "owner": self}

    def _begin(self, connection: sa.Connection) -> None:
        family = family_of(connection.dialect.name)
        if family != "sqlite" and autocommits(connection):
            connection.execution_options(isolation_level="READ COMMITTED")
        connection.begin()
        # If this process freezes or loses its network, the server frees the handler's locks for the next worker.
        limit = self._timeout + 1
        if family == "postgresql":
            limits = postgresql_limits(idle=limit, busy=limit)
            for statement in [limits] if connection.dialect.driver.startswith("psycopg") else limits.split("; "):
                connection.exec_driver_sql(statement)
        elif family == "mysql":
            lift_limits(connection)
            limit_mysql(connection, idle=limit, busy=limit)
        else:
            if getattr(connection.connection.driver_connection, "in_transaction", False):
                connection.exec_driver_sql("ROLLBACK")  # the engine has begun a deferred one, which is still empty
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            self._link.took_write_lock(connection.connection.driver_connection)


def _refuse_commit() -> None:
    raise RuntimeError("committing tx's connection would part the handler's writes from its mark: just return")


def _may_commit(connection: sa.Connection, statement: str) -> bool:
    """A stored procedure may. Not so within a savepoint, which the release of the witness would end too."""
    return bool(_CALL.match(statement)) and not connection.in_nested_transaction()


def _sqlite_has_rolled_back(connection: sa.Connection) -> bool:
    driver = connection.connection.driver_connection
    return connection.dialect.name == "sqlite" and not getattr(driver, "in_transaction", True)


class _HandlerSession(Session):
    def __init__(self, *arguments: Any, owner: SessionTransaction, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._owner = owner

    def get_bind(self, *arguments: Any, **options: Any) -> sa.Connection:
        return self._owner.witnessed_connection()

    def keep_what_was_committed(self) -> None:
        """Its `commit()` was not a real one, so from now on a `rollback()` must stop at a savepoint."""
        if not self.in_nested_transaction():
            self._owner.excuse_own_rollback()
            self.join_transaction_mode = "create_savepoint"

    @property
    def has_committed(self) -> bool:
        return self.join_transaction_mode == "create_savepoint"


sa.event.listen(_HandlerSession, "after_commit", _HandlerSession.keep_what_was_committed)
