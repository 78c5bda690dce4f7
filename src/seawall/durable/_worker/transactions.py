"""The transaction in which a handler runs. `HandlerTransaction` is the seam for an ORM other than SQLAlchemy."""

from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from seawall.durable._db.link import Link, lift_limits, limit_mysql, postgresql_limits
from seawall.durable._db.sql import Write, autocommits, dialect_of
from seawall.durable._worker.rollback_detector import RollbackDetector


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
        self.detector = RollbackDetector()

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
        self.detector.release(connection)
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
        self.detector.excuse_own_rollback()
        if self._connection is None or not self._connection.in_transaction():
            self.beginning = True
            self._link.leave_write_lock()
            self._connection = self._connection or self._connect()
            self._begin(self._connection)
            self.beginning = False
        else:
            self.detector.check_sqlite(self._connection)
        return self._connection

    def _connect(self) -> sa.Connection:
        connection = self._link.connect(self._engine)
        connection.commit = _refuse_commit  # type: ignore[method-assign]
        self.detector.follow(connection)
        return connection

    def _session_options(self) -> dict[str, Any]:
        # The handler's own `commit()` then only flushes, and cannot part its effect from the deduplication record.
        return {"join_transaction_mode": "rollback_only", "expire_on_commit": False, "owner": self}

    def _begin(self, connection: sa.Connection) -> None:
        dialect = dialect_of(connection.dialect.name)
        if dialect != "sqlite" and autocommits(connection):
            connection.execution_options(isolation_level="READ COMMITTED")
        connection.begin()
        # If this process freezes or loses its network, the server frees the handler's locks for the next worker.
        limit = self._timeout + 1
        if dialect == "postgresql":
            limits = postgresql_limits(idle=limit, busy=limit)
            for statement in [limits] if connection.dialect.driver.startswith("psycopg") else limits.split("; "):
                connection.exec_driver_sql(statement)
        elif dialect == "mysql":
            lift_limits(connection)
            limit_mysql(connection, idle=limit, busy=limit)
        else:
            if getattr(connection.connection.driver_connection, "in_transaction", False):
                connection.exec_driver_sql("ROLLBACK")  # the engine has begun a deferred one, which is still empty
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            self._link.took_write_lock(connection.connection.driver_connection)


def _refuse_commit() -> None:
    raise RuntimeError("committing tx's connection would part the handler's writes from its mark: just return")


class _HandlerSession(Session):
    def __init__(self, *arguments: Any, owner: SessionTransaction, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._owner = owner

    def get_bind(self, *arguments: Any, **options: Any) -> sa.Connection:
        connection = self._owner.connection()
        self._owner.detector.place(connection)
        return connection

    def keep_what_was_committed(self) -> None:
        """Its `commit()` was not a real one, so from now on a `rollback()` must stop at a savepoint."""
        if not self.in_nested_transaction():
            self._owner.detector.handler_committed()
            self.join_transaction_mode = "create_savepoint"


sa.event.listen(_HandlerSession, "after_commit", _HandlerSession.keep_what_was_committed)
