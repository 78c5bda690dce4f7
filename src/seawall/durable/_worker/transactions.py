"""The transaction in which a handler runs. `HandlerTransaction` is the seam for an ORM other than SQLAlchemy."""

import asyncio
import concurrent.futures
import contextlib
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.schema import ExecutableDDLElement

from seawall._sql.statements import Effect, effect_of
from seawall._util import clock
from seawall.durable._db import checked_cursor
from seawall.durable._db.connection_limit import ConnectionLimit
from seawall.durable._db.engines import note_healthy
from seawall.durable._db.link import Link, detached, lift_limits, limit_mysql, postgresql_limits
from seawall.durable._db.sql import Write, autocommits, dialect_of
from seawall.durable._worker import psycopg_fence
from seawall.durable._worker.fence import Fence, must_come_first
from seawall.durable._worker.marker import Marker
from seawall.durable._worker.open_cursors import OpenCursors
from seawall.durable._worker.rollback_detector import RollbackDetector
from seawall.durable._worker.session import AsyncHandlerSession, HandlerSession
from seawall.durable._worker.session_tasks import USED_TOO_LATE, SessionTasks, end_tasks
from seawall.sqlalchemy._private_names import await_


class HandlerTransaction(Protocol):
    """One attempt's transaction, on the store's database. All but `abort` are called in the handler's thread."""

    # True from when it starts to connect or begin until it has. A failure in that time is not the message's fault.
    beginning: bool
    # Over half of its time went on waiting for a connection that others held. A timeout is then not its fault either.
    was_kept_waiting: bool
    # A handler sets it before `open`. The transaction then runs its first and last statement.
    fence: Fence | None
    # A saga's local step has this in place of a fence. The transaction writes it before anything that may commit.
    marker: Marker | None

    def open(self) -> Any:
        """What the handler gets as `tx`."""

    def execute(self, write: Write) -> int:
        """Run one of the store's statements after all of the handler's, and return its row count."""

    def commit(self) -> None: ...

    def close(self) -> None:
        """Always called last. It rolls back what is not committed."""

    def abort(self) -> None:
        """The time is up: from now on it must not commit, and it should free its locks. It must not block."""


class SessionTransaction:
    """It begins when first used, so a handler that is calling out holds no connection, and no lock on SQLite.

    For an async handler, `engine` is the `sync_engine` of an async one, and the methods are called through `run_sync`.
    """

    _tx: HandlerSession | AsyncHandlerSession

    def __init__(self, engine: sa.Engine, timeout: float, limit: ConnectionLimit | None = None) -> None:
        self.beginning = False
        self.fence: Fence | None = None
        self.marker: Marker | None = None
        # If this process freezes or loses its network, the server frees the handler's locks after this many seconds.
        self._time_limit = timeout + 1
        self._engine, self._limit = engine, limit
        self._half_timeout, self.was_kept_waiting = timeout / 2, False
        self._link = Link()
        self._connection: sa.Connection | None = None
        self._handed_out: sa.Connection | None = None
        self._fenced: sa.RootTransaction | None = None
        self._detector = RollbackDetector()
        self._tasks: SessionTasks | None = None
        self._cursors: OpenCursors | None = None
        self._is_preparing = self._is_committing = self._is_closed = False

    def open(self) -> Session:
        self._tx = session = HandlerSession(self._engine, owner=self)
        return session

    def open_async(self) -> AsyncSession:
        self._tx = session = AsyncHandlerSession(self)
        self._tasks = SessionTasks()
        return session

    def execute(self, write: Write) -> int:
        self._flush()
        return self.connection().execute(*write).rowcount

    def commit(self) -> None:
        if self._has_nothing_to_commit():
            return self._link.check()
        self._flush()
        self._is_committing = True
        if self._session.has_commit_hooks:
            self._session.commit()  # it calls `session_committed` between the hooks before and those after
        else:
            self._commit()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, connection = True, self._connection
        try:
            if not self._is_unused():
                self._close_connection(connection)
        finally:
            self._leave_limit()
            # The session refers back to this object. Parted, both are freed without the garbage collector's help.
            del self._tx
            self._connection = self._handed_out = self._fenced = self._tasks = self._cursors = None

    def _close_connection(self, connection: sa.Connection | None) -> None:
        self._link.leave_write_lock()
        self._link.replace_on_abort(None)
        try:
            self._session.close()
            if connection is not None and not (connection.invalidated or connection.closed):
                if self._cursors:
                    self._cursors.close()
                connection.rollback()
                lift_limits(connection)
        except sa.exc.SQLAlchemyError:
            if connection is not None and not connection.closed:
                connection.invalidate()
        finally:
            if connection is not None:
                self._link.release(connection)

    async def end_async(self, *, commit: Callable[[], None] | None) -> None:
        """Call `commit` if given, and close. The handler's tasks that are still using `tx` are cancelled first."""
        assert self._tasks
        if not (busy := self._tasks.shut_out()):
            return await self._run_async(partial(self._commit_and_close, commit) if commit else self.close)
        try:
            await end_tasks(busy)
        finally:
            await self._run_async(self.close)
        if commit:
            raise RuntimeError("the handler returned while one of its tasks was using tx: await that task first")

    async def _run_async(self, end: Callable[[], None]) -> None:
        """Only what may wait for the database needs `run_sync`."""
        assert isinstance(self._tx, AsyncHandlerSession)
        if self._has_nothing_to_commit():
            return end()
        await self._tx.run_sync(lambda _: end())

    def abort(self) -> None:
        self._link.abort()
        self._leave_limit()

    def connection(self) -> sa.Connection:
        self._link.check()
        if self._is_closed:
            raise RuntimeError(USED_TOO_LATE)
        if self._connection is not None and self._connection.closed:
            raise RuntimeError("the handler closed tx's connection, which rolled back its writes: leave it open")
        self._detector.expect_own_rollback()
        if self._connection is None or not self._connection.in_transaction():
            self.beginning = True
            self._link.leave_write_lock()
            if self._connection is None:
                self._connection = self._connect()
            else:
                self._link.follow(self._connection)
            if not self._engine.dialect.is_async:  # a task is cancelled, and gives its connection back
                self._link.replace_on_abort(partial(detached, self._connection.connection))
            self._begin(self._connection)
            self.beginning = False
        else:
            self._detector.check_sqlite(self._connection)
        return self._connection

    def connection_for(self, statement: object) -> sa.Connection:
        """For a statement or a flush of the handler's. With None, the handler asks for the connection itself."""
        self.admit_task()
        if self._is_preparing:  # each would take a connection, and only one of those would be committed
            raise RuntimeError("two tasks or threads used tx at once: let one call end before the next begins")
        self._is_preparing, is_first_use = True, self._connection is None
        try:
            connection = self._prepare_for(statement)
        except asyncio.CancelledError:
            self.beginning = False  # a cancellation says nothing about the database
            if is_first_use:
                self._undo_first_use()
            raise
        finally:
            self._is_preparing = False
        if statement is None and self._handed_out is not connection:
            self._handed_out = connection
            sa.event.listen(connection, "before_cursor_execute", self._check_direct_use)
            if self._tasks:
                self._tasks.follow(connection)
        return connection

    def _check_direct_use(self, connection: sa.Connection, *_: object) -> None:
        """Calls on the connection itself pass the session by, and after a rollback it would reconnect and write."""
        if self._is_closed:
            return
        self._link.check()
        if connection.dialect.name != "sqlite" and autocommits(connection):
            raise RuntimeError("tx's connection is in AUTOCOMMIT, perhaps since it reconnected: use tx itself")

    def admit_task(self) -> None:
        if self._tasks:
            self._tasks.admit()

    def _undo_first_use(self) -> None:
        """The handler may go on to use `tx`, whose `rollback()` cannot revive a connection that it never got."""
        if (connection := self._connection) and connection.invalidated:
            self._connection = None
            self._link.release(connection)

    def _prepare_for(self, statement: object) -> sa.Connection:
        connection = self.connection()
        if self.fence and not (isinstance(statement, sa.TextClause) and must_come_first(statement.text)):
            self.fence.has_begun = True
            self._begin_fence(connection, self.fence)
        elif not self.fence and _may_commit(connection, statement):
            self._mark(connection)
        self._detector.place(connection)
        return connection

    def session_committed(self) -> bool:
        if self._is_committing:
            self._is_committing = False
            self._commit()
            return True
        self._detector.handler_committed()
        return False

    @property
    def _session(self) -> HandlerSession:
        return self._tx if isinstance(self._tx, HandlerSession) else self._tx.sync_session

    def _is_unused(self) -> bool:
        return self._connection is None and not self._tx.in_transaction()

    def _has_nothing_to_commit(self) -> bool:
        can_wait = self.fence is not None and self.fence.can_be_left_to_settling
        return can_wait and self._is_unused() and not self._tx.has_commit_hooks

    def _commit_and_close(self, commit: Callable[[], None]) -> None:
        try:
            commit()
        finally:
            self.close()

    def _flush(self) -> None:
        if not self._session.is_active:
            raise RuntimeError(
                "a flush failed and rolled back the writes in tx, and its error was caught: "
                "let it through, or make that write inside `with tx.begin_nested()`"
            )
        self._session.flush()

    def _commit(self) -> None:
        """The lease is checked last, so that its row is locked for no longer than the commit takes."""
        fence = self.fence
        if fence and fence.can_be_left_to_settling and self._connection is None:
            return self._link.check()
        connection = self.connection()
        if fence and psycopg_fence.fits(connection):
            psycopg_fence.complete_and_commit(connection, fence)
        elif fence:
            if not self._fenced:
                self._begin_fence(connection, fence)
            fence.check(connection.execute(*fence.completion()).rowcount)
        self._detector.release(connection)
        if self.marker and self.marker.was_written:
            connection.execute(*self.marker.deleting())
        self._link.leave_write_lock()
        self._link.check()
        sa.Connection.commit(connection)
        note_healthy(connection)
        if fence:
            fence.is_recorded = True

    def _connect(self) -> sa.Connection:
        if self._limit and (turn := self._limit.request(self)):
            self._link.check()  # after a cut, nobody would end the wait
            began = clock.real_now()
            with contextlib.suppress(concurrent.futures.CancelledError):
                await_(asyncio.wrap_future(turn)) if self._engine.dialect.is_async else turn.result()
            self.was_kept_waiting = clock.real_now() - began > self._half_timeout
        connection = self._link.connect(self._engine)
        connection.commit = _refuse_commit  # type: ignore[method-assign]
        if connection.dialect.name != "postgresql":
            self._detector.follow(connection, was_committed=self._fence_stands)
        if connection.dialect.name == "sqlite":
            self._cursors = OpenCursors(connection)
            if not connection.dialect.is_async:
                sa.event.listen(connection, "after_cursor_execute", partial(_check_result, self._link))
        return connection

    def _leave_limit(self) -> None:
        if self._limit:
            self._limit.release(self)

    def _begin(self, connection: sa.Connection) -> None:
        dialect, limit = dialect_of(connection.dialect.name), self._time_limit
        if dialect != "sqlite" and autocommits(connection):
            connection.execution_options(isolation_level="READ COMMITTED")
        connection.begin()
        if dialect == "mysql":
            lift_limits(connection)
            limit_mysql(connection, idle=limit, busy=limit)
        elif dialect == "sqlite":
            if getattr(connection.connection.driver_connection, "in_transaction", False):
                connection.exec_driver_sql("ROLLBACK")  # the engine has begun a deferred one, which is still empty
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            self._link.took_write_lock(connection.connection.driver_connection)
        elif not self.fence:  # a fence's first statement sets the limits
            limits = postgresql_limits(idle=limit, busy=limit)
            for statement in [limits] if connection.dialect.driver.startswith("psycopg") else limits.split("; "):
                connection.exec_driver_sql(statement)

    def _begin_fence(self, connection: sa.Connection, fence: Fence) -> None:
        """Again after each rollback of the handler's own."""
        if self._fenced is not connection.get_transaction():
            self.beginning = True
            if psycopg_fence.fits(connection):
                psycopg_fence.begin(connection, fence, self._time_limit)
            else:
                connection.execute(*fence.beginning(self._time_limit))
            self.beginning, self._fenced = False, connection.get_transaction()

    def _mark(self, connection: sa.Connection) -> None:
        if self.marker is None and connection.dialect.name != "postgresql":  # `_fence_stands` needs one too
            self.marker = Marker(dialect_of(connection.dialect.name), uuid.uuid4().hex)
        if self.marker is None or self._fenced is connection.get_transaction():
            return
        # A savepoint may take the marker with it, so there it is written each time.
        if not connection.in_nested_transaction():
            self._detector.release(connection)  # the marker cannot speak for a rollback that came before it
            self._fenced = connection.get_transaction()
        connection.execute(*self._first_statement())

    def _first_statement(self) -> Write:
        if self.fence:
            return self.fence.beginning(self._time_limit)
        assert self.marker
        return self.marker.writing(self._time_limit)

    def _fence_stands(self, connection: sa.Connection) -> bool:
        """After the transaction has ended unexpectedly, this tells a commit from a rollback."""
        if self._fenced is not connection.get_transaction():
            return False
        return not connection.execute(*self._first_statement()).rowcount


def _may_commit(connection: sa.Connection, statement: object) -> bool:
    """With None, the caller gets the connection itself, and can do anything."""
    dialect = dialect_of(connection.dialect.name)
    if isinstance(statement, sa.TextualSelect):
        statement = statement.element
    if isinstance(statement, sa.TextClause):
        return bool(effect_of(statement.text, dialect) & Effect.ANY_COMMIT)
    return statement is None or isinstance(statement, ExecutableDDLElement)


def _check_result(link: Link, connection: object, cursor: Any, sql: str, values: object, context: Any, *_: Any) -> None:
    checked_cursor.check(link)
    if context is not None and context.cursor is cursor:  # its result is yet to be made
        context.cursor = checked_cursor.CheckedCursor(cursor, link)


def _refuse_commit() -> None:
    raise RuntimeError(
        "committing tx's connection would part the handler's writes from its deduplication record: just return"
    )
